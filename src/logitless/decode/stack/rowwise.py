"""The kernels between products: the residual stream with its norms, and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.decode.stack import tiles
from logitless.decode.stack.layers import Norm
from logitless.decode.stack.overlap import start_next, wait_for_inputs
from logitless.decode.stack.product import activated
from logitless.kernels.launch import kernel
from logitless.kernels.tiles import ceil_div, power_of_two

_GATES = 1024


@triton.jit
def inverse_rms(x: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + epsilon)


@kernel("tap_stride")
def add_and_normalize(
    stream: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    tap: tl.tensor,
    tap_stride: tl.tensor,
    weight: tl.tensor,
    parts_weight: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    gain: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    FRESH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, at = cols < WIDTH, row * WIDTH + cols
    scales = tl.load(weight + cols, inside, 0).to(tl.float32) + offset
    if parts_weight is not None:
        parts_scales = tl.load(parts_weight + cols, inside, 0).to(tl.float32) + offset
    wait_for_inputs(OVERLAP)

    state = tl.zeros((BLOCK,), tl.float32) if FRESH else tl.load(stream + at, inside, 0)
    added = tl.load(parts + at, inside, 0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        added += tl.load(parts + part * tl.num_programs(0) * WIDTH + at, inside, 0)
    if parts_weight is not None:
        added *= inverse_rms(added, epsilon, WIDTH) * parts_scales
    state += gain * added
    tl.store(stream + at, state, inside)
    tl.store(tap + row * tap_stride * WIDTH + cols, state, inside & (tap_stride > 0))
    tl.store(out + at, state * inverse_rms(state, epsilon, WIDTH) * scales, inside)


@kernel()
def gate_in_place(
    gate: tl.tensor, up: tl.tensor, count: tl.tensor, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gates, ups = tl.load(gate + at, inside).to(tl.float32), tl.load(up + at, inside).to(tl.float32)
    tl.store(gate + at, activated(gates, ACTIVATION) * ups, inside)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """Overwrites `gate`."""
    count = gate.numel()
    gate_in_place[(ceil_div(count, _GATES),)](gate, up, count, ACTIVATION=activation, BLOCK=_GATES)
    return gate


class Stream:
    """The residual stream, in float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._state: Tensor | None = None

    def add(
        self,
        parts: Tensor,
        norm: Norm,
        *,
        parts_norm: Norm | None = None,
        gain: float = 1.0,
        tap: Tensor | None = None,
    ) -> Tensor:
        """Add the sum of `[parts, rows, width]`, and give the normalized stream. `tap` receives it as it is.

        The first call waits for all earlier kernels, so later ones may read what those wrote at any time.
        """
        (count, rows, width), device = parts.shape, parts.device
        fresh = self._state is None
        if fresh:
            self._state = torch.empty(rows, width, dtype=torch.float32, device=device)
        out = torch.empty(rows, width, dtype=self._dtype, device=device)
        block, overlap = power_of_two(width), tiles.overlaps(device)
        add_and_normalize[(rows,)](
            self._state,
            parts,
            out,
            out if tap is None else tap,
            0 if tap is None else tap.stride(0) // width,
            norm.weight,
            None if parts_norm is None else parts_norm.weight,
            norm.epsilon,
            norm.offset,
            gain,
            WIDTH=width,
            BLOCK=block,
            PARTS=count,
            FRESH=fresh,
            OVERLAP=overlap,
            num_warps=min(16, max(1, block // 256)),
            launch_pdl=overlap and not fresh,
        )
        return out
