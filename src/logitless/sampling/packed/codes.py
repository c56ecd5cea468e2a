"""Low-bit codes of a head and of hidden states, with the norms that bound what the codes lose.

With centres c and m, `h @ w = (h - m) @ (w - c) + (h - m) @ c + m @ w`. Only the first term is coded, after
a gain has moved spread between the two operands, channel by channel.

Codes lie in the order that the screen reads them: `[tile, unit, plane, entry, channel]`. A unit is two
planes of consecutive channels at eight bits, and four at six, of which the fourth is not stored. Its codes
are multiples of four, whose three bit pairs are the low bits of the other planes' codes. Those are chosen
knowing their low bits, so they are multiplied as they lie, and every code is within two of its target.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.quantize import nearest
from logitless.kernels.tiles import ceil_div, tiles_for
from logitless.sampling import layout
from logitless.sampling.gumbel_kernels import TILE
from logitless.sampling.layout import Codes

UNIT = tl.constexpr(layout.UNIT)
FINE = tl.constexpr(128)  # the steps of a hidden state's second code in one of its first

# The facts of an entry, and of a hidden state.
STEP = tl.constexpr(0)
SHIFT = tl.constexpr(1)  # its exact term
ERROR = tl.constexpr(2)  # the norm of what the codes lose
SIZE = tl.constexpr(3)  # an entry's norm as coded, a hidden state's before
RAW = tl.constexpr(4)  # bounds the rounding of float32 sums, the exact logit's included


class Coded(NamedTuple):
    """Hidden states as `[block, unit, plane, block rows * depth, channel]` codes, and `[facts, rows]`."""

    codes: Tensor
    facts: Tensor
    block: int
    depth: int  # codes a value: with a second, the hidden state's rounding hardly widens the bound


@triton.jit
def _norm(squares: tl.tensor) -> tl.tensor:
    """At least the true norm, despite rounding and underflow."""
    return tl.sqrt(tl.sum(squares, 1) + 1e-30) * 1.001


@triton.jit
def _channels(
    rows: tl.tensor, k: tl.tensor, dim: tl.tensor, centre: tl.tensor, gain: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Channels `k` of the rows, and the same centred and balanced."""
    x = tl.load(rows + k, k < dim, 0.0).to(tl.float32)
    return x, (x - tl.load(centre + k, k < dim, 0.0)) * tl.load(gain + k, k < dim, 0.0)


@kernel("vocab", "padded")
def _code_head(
    weight: tl.tensor,
    vocab: tl.tensor,
    padded: tl.tensor,
    dim: tl.tensor,
    frame: tl.tensor,
    codes: tl.tensor,
    facts: tl.tensor,
    BITS: tl.constexpr,
    PLANE: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    entry = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    rows = weight + tl.minimum(entry, vocab - 1).to(tl.int64)[:, None] * dim
    centre, gain, hidden_centre, units = frame, frame + dim, frame + 2 * dim, tl.cdiv(dim, UNIT)
    peaks = tl.zeros((HEIGHT, UNIT), tl.float32)
    shifts, raws = peaks, peaks
    for unit in range(units):
        k = unit * UNIT + tl.arange(0, UNIT)[None, :]
        x, y = _channels(rows, k, dim, centre, gain)
        peaks, shifts = tl.maximum(peaks, tl.abs(y)), shifts + x * tl.load(hidden_centre + k, k < dim, 0.0)
        reach = tl.abs(x) + tl.abs(tl.load(centre + k, k < dim, 0.0))
        raws += reach * reach
    step = tl.maximum(tl.max(peaks, 1), 1e-30) * (1 / 126)
    tl.store(facts + padded * STEP + entry, step)
    tl.store(facts + padded * SHIFT + entry, tl.sum(shifts, 1))
    tl.store(facts + padded * RAW + entry, _norm(raws))

    PLANES: tl.constexpr = UNIT // PLANE
    STORED: tl.constexpr = PLANES * BITS // 8
    lane, steps = tl.arange(0, PLANE)[None, :], (1 / step)[:, None]
    out = (
        codes
        + ((entry // TILE).to(tl.int64) * (units * STORED * TILE) + entry % TILE)[:, None] * PLANE
        + lane
    )
    errors = tl.zeros((HEIGHT, PLANE), tl.float32)
    sizes = errors
    for unit in range(units):
        for turn in tl.static_range(PLANES):  # the last plane first
            y = (
                _channels(rows, unit * UNIT + (PLANES - 1 - turn) * PLANE + lane, dim, centre, gain)[1]
                * steps
            )
            if BITS == 8:
                code = nearest(y)
            elif turn == 0:
                fourth = tl.minimum(tl.maximum(nearest(y * 0.25), -32), 31)
                code = fourth * 4
            else:
                low = (fourth >> (2 * turn - 2)) & 3
                code = tl.minimum(tl.maximum(nearest((y - low) * 0.25), -32), 31) * 4 + low
            if BITS == 8 or turn > 0:
                tl.store(out + (unit * STORED + PLANES - 1 - turn) * (TILE * PLANE), code.to(tl.int8))
            coded = code.to(tl.float32)
            errors, sizes = errors + (y - coded) * (y - coded), sizes + coded * coded
    size = _norm(sizes) * step
    tl.store(facts + padded * ERROR + entry, _norm(errors) * step + size * 2**-18)
    tl.store(facts + padded * SIZE + entry, size)


@kernel("rows", "padded")
def _code_hidden(
    hidden: tl.tensor,
    rows: tl.tensor,
    padded: tl.tensor,
    dim: tl.tensor,
    frame: tl.tensor,
    codes: tl.tensor,
    facts: tl.tensor,
    counters: tl.tensor,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    PLANE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    slot, units = tl.program_id(0) + tl.arange(0, 1), tl.cdiv(dim, UNIT)
    row = hidden + tl.minimum(slot, rows - 1).to(tl.int64)[:, None] * dim
    weight_centre, centre, gain = frame, frame + 2 * dim, frame + 3 * dim
    peaks = tl.zeros((1, WIDTH), tl.float32)
    shifts, raws, centres, sizes, errors = peaks, peaks, peaks, peaks, peaks
    for start in range(0, dim, WIDTH):
        k = start + tl.arange(0, WIDTH)[None, :]
        x, y = _channels(row, k, dim, centre, gain)
        middle = tl.load(centre + k, k < dim, 0.0)
        shifts += (x - middle) * tl.load(weight_centre + k, k < dim, 0.0)
        peaks, sizes = tl.maximum(peaks, tl.abs(y)), sizes + y * y
        raws, centres = raws + x * x, centres + middle * middle
    step = tl.maximum(tl.max(peaks, 1), 1e-30) * (1 / 127)
    out = codes + ((slot // BLOCK).to(tl.int64) * (units * (UNIT // PLANE) * BLOCK) + slot % BLOCK)[
        :, None
    ] * (DEPTH * PLANE)
    for start in range(0, dim, WIDTH):
        k = start + tl.arange(0, WIDTH)[None, :]
        rest = _channels(row, k, dim, centre, gain)[1] * (1 / step)[:, None]
        for level in tl.static_range(DEPTH):
            code = nearest(rest)
            place = k // PLANE * (BLOCK * DEPTH * PLANE) + level * PLANE + k % PLANE
            tl.store(out + place, code.to(tl.int8), k < units * UNIT)
            rest = (rest - code) * FINE
        errors += rest * rest
    # A tensor core may truncate each of its additions; the sums above are trees.
    raw = (_norm(raws) * (dim * 1.125 + 128) + _norm(centres) * (dim / 16 + 128)) * 2**-23
    tl.store(facts + padded * STEP + slot, step)
    tl.store(facts + padded * SHIFT + slot, tl.sum(shifts, 1))
    tl.store(facts + padded * ERROR + slot, _norm(errors) * step * (1 / FINE**DEPTH))
    tl.store(facts + padded * SIZE + slot, _norm(sizes))
    tl.store(facts + padded * RAW + slot, raw)
    if counters is not None:
        tl.store(counters + tl.arange(0, 4), 0, tl.program_id(0) == 0)


def code_head(weight: Tensor, packed: Codes) -> None:
    height = min(TILE.value, tiles_for(weight.device).row_elements // 512)
    padded = packed.facts.shape[1]
    _code_head[(padded // height,)](
        *(weight, len(weight), padded, weight.shape[1], packed.frame, packed.codes, packed.facts),
        BITS=packed.bits,
        PLANE=packed.width,
        HEIGHT=height,
        num_warps=4,
    )


def code_hidden(
    hidden: Tensor, packed: Codes, block: int, depth: int, counters: Tensor | None = None
) -> Coded:
    """Also zeroes four `counters`, which saves a launch."""
    (rows, dim), units = hidden.shape, packed.codes.shape[1]
    blocks = ceil_div(rows, block)
    codes = hidden.new_empty(
        blocks, units, layout.UNIT // packed.width, block * depth, packed.width, dtype=torch.int8
    )
    facts = packed.facts.new_empty(layout.FACTS, blocks * block)
    # Rows past the last keep whatever codes memory holds: any int8 is harmless, and no result is stored.
    _code_hidden[(rows,)](
        *(hidden, rows, blocks * block, dim, packed.frame, codes, facts, counters),
        BLOCK=block,
        DEPTH=depth,
        PLANE=packed.width,
        WIDTH=4096,
        num_warps=16,
    )
    return Coded(codes, facts, block, depth)
