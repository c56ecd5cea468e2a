"""Per-row quantization of centred and balanced rows, in eight bits or six.

At six bits a row is four quarters, of which the last is not stored. Its codes are multiples of four, whose
three bit pairs are the low bits of the other quarters' codes. Those are chosen knowing their low bits, so
they are multiplied as they lie, as int8.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.tiles import ceil_div, power_of_two, tiles_for

# What quantization learns about each row x is a float32 table `[FACTS, rows]`.
STEP = tl.constexpr(0)  # the value of one code step
SHIFT = tl.constexpr(1)  # (x - centre * shift_centring) @ probe + offset
SIZE = tl.constexpr(2)  # the norm of x - centre * size_centring
ENERGY = tl.constexpr(3)  # the squared norm of what is coded
FACTS = 4
# With `bounds`, two more: at least the norms of what the codes lose, and of what is coded.
ERROR, NORM = tl.constexpr(4), tl.constexpr(5)
FINE = tl.constexpr(128)  # the steps of a value's second code in one of its first


class Frame(NamedTuple):
    """A row x is coded as `(x - centre) * gain`. The vectors are float32 `[dim]`."""

    centre: Tensor
    gain: Tensor
    probe: Tensor  # the other operand's centre, whose product with x stays exact
    shift_centring: float
    size_centring: float
    offsets: Tensor | None = None  # one for each row of the matrix
    bounds: float | None = None  # asks for ERROR, NORM, and a SIZE that also covers this share of the centre


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """The nearest int32. Adding 1.5 * 2**23 leaves it in the low bits, without a slow conversion."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def _norm_bound(squared: tl.tensor) -> tl.tensor:
    """At least the true norm, despite rounding and underflow."""
    return tl.sqrt(squared + 1e-30) * 1.001


@triton.jit
def _six_bits(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(nearest(x * 0.25), -32), 31)


@triton.jit
def _row(rows: tl.tensor, first: tl.tensor, slot: tl.tensor, count: tl.tensor) -> tl.tensor:
    if rows is None:
        row = tl.where(slot < count, first + slot, 0)
    else:
        row = tl.maximum(tl.load(rows + first + slot, slot < count, 0), 0)
    return row.to(tl.int64)


@triton.jit
def _chunks(
    first: tl.tensor, k: tl.tensor, dim: tl.tensor, CHUNKS: tl.constexpr, SPAN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    chunks = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(CHUNKS):
        chunks = chunks + (tl.load(first + i * SPAN, k < tl.minimum(dim - i * SPAN, SPAN), 0.0),)  # noqa: RUF005
    return chunks


@kernel("first", "count", "fact_stride", "rounds")
def _quantize(
    matrix: tl.tensor,
    rows: tl.tensor,
    centre: tl.tensor,
    gain: tl.tensor,
    probe: tl.tensor,
    shift_centring: tl.tensor,
    size_centring: tl.tensor,
    offsets: tl.tensor,
    bounds: tl.tensor,
    codes: tl.tensor,
    facts: tl.tensor,
    fact_stride: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    dim: tl.tensor,
    code_dim: tl.tensor,
    rounds: tl.tensor,
    BITS: tl.constexpr,
    DEPTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    PLANE: tl.constexpr,
) -> None:
    # A row is a tuple of chunks of `SPAN` channels, so that a width between powers of two wastes few lanes.
    k = tl.arange(0, WIDTH)[None, :]
    centres, gains = _chunks(centre + k, k, dim, CHUNKS, SPAN), _chunks(gain + k, k, dim, CHUNKS, SPAN)
    probes, both_centres = _chunks(probe + k, k, dim, CHUNKS, SPAN), tl.zeros((1, WIDTH), tl.float32)
    for i in tl.static_range(CHUNKS):
        both_centres += centres[i] * probes[i]
    uncentred_shift = tl.sum(both_centres) * (1 - shift_centring)
    if bounds is not None:
        squares = tl.zeros((1, WIDTH), tl.float32)
        for i in tl.static_range(CHUNKS):
            squares += centres[i] * centres[i]
        centre_size = _norm_bound(tl.sum(squares)) * bounds

    slot = tl.program_id(0) * rounds * HEIGHT + tl.arange(0, HEIGHT)
    next_row, row_after = _row(rows, first, slot, count), _row(rows, first, slot + HEIGHT, count)
    ahead = _chunks(matrix + next_row[:, None] * dim + k, k, dim, CHUNKS, SPAN)
    for turn in range(rounds):
        # The next rows load while these are reduced.
        current, row, next_row = ahead, next_row, row_after
        ahead = _chunks(
            matrix + next_row[:, None] * dim + k, k, tl.where(turn + 1 < rounds, dim, 0), CHUNKS, SPAN
        )
        row_after = _row(rows, first, slot + 2 * HEIGHT, count)
        sizes = tl.zeros((HEIGHT, WIDTH), tl.float32)
        shifts, energies, peaks = sizes, sizes, sizes
        coded = ()  # type: tuple[tl.tensor, ...]
        for i in tl.static_range(CHUNKS):
            x = current[i].to(tl.float32)
            sized = tl.fma(centres[i], -size_centring, x)
            x -= centres[i]
            sizes, shifts = sizes + sized * sized, shifts + x * probes[i]
            x *= gains[i]
            energies, peaks, coded = energies + x * x, tl.maximum(peaks, tl.abs(x)), coded + (x,)  # noqa: RUF005

        live, fact = slot < count, facts + first + slot
        shift, step = tl.sum(shifts, 1) + uncentred_shift, tl.maximum(tl.max(peaks, 1), 1e-30) / 127
        if offsets is not None:
            shift += tl.load(offsets + row).to(tl.float32)
        tl.store(fact + fact_stride * STEP, step, live)
        tl.store(fact + fact_stride * SHIFT, shift, live)
        size, energy = tl.sum(sizes, 1), tl.sum(energies, 1)
        tl.store(fact + fact_stride * ENERGY, energy, live)
        out = codes + (slot // TILE).to(tl.int64)[:, None] * (TILE * DEPTH * code_dim)
        out, errors, steps = out + (slot % TILE * PLANE)[:, None], tl.zeros_like(sizes), (1 / step)[:, None]
        if BITS == 6:
            last = _six_bits(coded[3] * steps)
        for i in tl.static_range(CHUNKS):
            rest = coded[i] * steps
            if BITS == 8:
                code, place = nearest(rest), (i * SPAN + k) // PLANE * (TILE * PLANE) + k % PLANE
                stored = live[:, None] & (k < code_dim - i * SPAN)
                tl.store(out + place, code.to(tl.int8), stored)
            elif i < 3:
                low = (last >> (4 - 2 * i)) & 3
                code, place = (
                    _six_bits(rest - low) * 4 + low,
                    (k // PLANE * 3 + i) * (TILE * PLANE) + k % PLANE,
                )
                tl.store(out + place, code.to(tl.int8), live[:, None] & (k < SPAN))
            else:
                code = last * 4
            rest -= code
            if DEPTH == 2:
                code = nearest(rest * FINE)
                tl.store(out + code_dim + place, code.to(tl.int8), stored)
                rest -= code * (1 / FINE)
            errors += rest * rest
        if bounds is None:
            tl.store(fact + fact_stride * SIZE, tl.sqrt(size), live)
        else:
            tl.store(fact + fact_stride * SIZE, _norm_bound(size) + centre_size, live)
            error = _norm_bound(tl.sum(errors, 1)) * step + _norm_bound(energy) * 2**-18  # with float32's own
            tl.store(fact + fact_stride * ERROR, error, live)
            tl.store(fact + fact_stride * NORM, _norm_bound(energy), live)
        slot += HEIGHT


def quantize(
    matrix: Tensor,
    rows: Tensor | None,
    span: range,
    frame: Frame,
    codes: Tensor,
    facts: Tensor,
    bits: int = 8,
) -> None:
    """Code `matrix[rows[span]]` into the top of `codes` and `facts[:, span]`. A negative row reads row 0.

    `codes` may be wider than the matrix; the excess stands for zeros. At 16 bits each row takes two of
    `codes`, the second for what the first loses. Codes of `[tiles, planes, rows, channels]` are stored in
    that order, which six bits need: each quarter's first plane, then each one's second, and so on.
    """
    tile, plane = codes.shape[2:] or (1, 16)
    code_dim = codes.shape[1] * (plane if codes.ndim == 4 else 1)
    if bits == 6:
        chunks, chunk = 4, code_dim // 3
        width = max(128, power_of_two(chunk))
    else:  # a thread takes up to six runs of four
        chunk = width = 128 * min(16, power_of_two(ceil_div(code_dim, 768)))
        chunks = ceil_div(code_dim, width)
    height, rounds = tiles_for(matrix.device).row_elements // 8192, min(8, ceil_div(len(span), 1024))
    _quantize[(ceil_div(len(span), height * rounds),)](
        *(matrix, rows, *frame, codes, facts, facts.shape[1], span.start, len(span)),
        *(matrix.shape[1], code_dim, rounds),
        BITS=min(bits, 8),
        DEPTH=ceil_div(bits, 8),
        HEIGHT=height,
        WIDTH=width,
        CHUNKS=chunks,
        SPAN=chunk,
        TILE=tile,
        PLANE=plane,
        num_warps=min(16, width // 128),
    )
