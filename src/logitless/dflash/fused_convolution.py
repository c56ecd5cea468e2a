"""DFlash 2's convolution along a block's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.decode.stack import tiles
from logitless.decode.stack.overlap import start_next, wait_for_inputs
from logitless.kernels.launch import kernel
from logitless.kernels.tiles import ceil_div

_CHANNELS = 512


@triton.jit
def _summed(first: tl.tensor, stride: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    total = tl.load(first, inside, 0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(first + part * stride, inside, 0)
    return total


@kernel("block", "stage")
def convolve(
    parts: tl.tensor,
    bases: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    block: tl.tensor,
    stage: tl.tensor,
    WIDTH: tl.constexpr,
    REACH: tl.constexpr,
    GROUPS: tl.constexpr,
    PARTS: tl.constexpr,
    OFFSET_PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    wait_for_inputs(OVERLAP)
    row, rows = tl.program_id(0), tl.num_programs(0)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    total = tl.zeros((CHANNELS,), tl.float32)
    for back in tl.static_range(REACH):
        inside, tap = (channels < WIDTH) & (row % block >= back), stage * REACH + back
        first = offsets + (row * 2 * REACH + tap) * GROUPS + channels // (WIDTH // GROUPS)
        factors = _summed(first, rows * 2 * REACH * GROUPS, inside, OFFSET_PARTS)
        factors += tl.load(bases + tap * WIDTH + channels, inside, 0).to(tl.float32)
        total += factors * _summed(parts + (row - back) * WIDTH + channels, rows * WIDTH, inside, PARTS)
    tl.store(out + row * WIDTH + channels, total, channels < WIDTH)


def convolved(
    bases: Tensor, offsets: Tensor, block: int, parts: Tensor, stage: int, dtype: torch.dtype
) -> Tensor:
    """One stage, on the sum of `[parts, rows, width]`. The `offsets` come in parts too."""
    (count, rows, width), reach = parts.shape, bases.shape[1]
    out, overlap = parts.new_empty(rows, width, dtype=dtype), tiles.overlaps(parts.device)
    convolve[rows, ceil_div(width, _CHANNELS)](
        parts,
        bases,
        offsets,
        out,
        block,
        stage,
        WIDTH=width,
        REACH=reach,
        GROUPS=offsets.shape[2] // (2 * reach),
        PARTS=count,
        OFFSET_PARTS=len(offsets),
        CHANNELS=_CHANNELS,
        OVERLAP=overlap,
        launch_pdl=overlap,
    )
    return out
