"""Per-row quantization of centred and balanced rows, in eight bits or six.

At six bits a unit of 256 channels is four planes, of which the fourth is not stored. Its codes are multiples
of four, whose three bit pairs are the low bits of the other planes' codes. Those are chosen knowing their low
bits, so they are multiplied as they lie, as int8.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.tiles import ceil_div, tiles_for

# What quantization learns about each row x is a float32 table `[FACTS, rows]`.
STEP = tl.constexpr(0)  # the value of one code step
SHIFT = tl.constexpr(1)  # (x - centre * shift_centring) @ probe + offset
SIZE = tl.constexpr(2)  # the norm of x - centre * size_centring
ENERGY = tl.constexpr(3)  # the squared norm of what is coded
FACTS = 4
ERROR = tl.constexpr(4)  # only with `bounds`: at least the norm of what the codes lose
UNIT = tl.constexpr(256)
FINE = tl.constexpr(128)  # the steps of a value's second code in one of its first


class Frame(NamedTuple):
    """A row x is coded as `(x - centre) * gain`. The vectors are float32 `[dim]`."""

    centre: Tensor
    gain: Tensor
    probe: Tensor  # the other operand's centre, whose product with x stays exact
    shift_centring: float
    size_centring: float
    offsets: Tensor | None = None  # one for each row of the matrix
    bounds: float | None = None  # asks for ERROR, and for a SIZE that also covers this share of the centre


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """The nearest int32. Adding 1.5 * 2**23 leaves it in the low bits, without a slow conversion."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def norm_bound(squared: tl.tensor) -> tl.tensor:
    """At least the true norm, despite rounding and underflow."""
    return tl.sqrt(squared + 1e-30) * 1.001


@triton.jit
def _six_bit_codes(x: tl.tensor) -> tl.tensor:
    """Of whole units, in steps. The fourth plane's are among them."""
    planes = tl.reshape(x, (x.shape[0], x.shape[1] // UNIT, 4, UNIT // 4))
    plane = tl.arange(0, 4)[None, None, :, None]
    fourth = tl.sum(tl.where(plane == 3, _six_bits(planes), 0), 2, keep_dims=True)
    low = tl.where(plane == 3, 0, (fourth >> tl.maximum(4 - 2 * plane, 0)) & 3)
    return tl.reshape(_six_bits(planes - low) * 4 + low, x.shape)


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
def _chunks(first: tl.tensor, k: tl.tensor, dim: tl.tensor, CHUNKS: tl.constexpr) -> tuple[tl.tensor, ...]:
    chunks = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(CHUNKS):
        chunks = chunks + (tl.load(first + i * k.shape[1], k < dim - i * k.shape[1], 0.0),)  # noqa: RUF005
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
) -> None:
    # A row is a tuple of chunks, so that a width between powers of two wastes few lanes.
    k = tl.arange(0, WIDTH)[None, :]
    centres, gains = _chunks(centre + k, k, dim, CHUNKS), _chunks(gain + k, k, dim, CHUNKS)
    probes, both_centres = _chunks(probe + k, k, dim, CHUNKS), tl.zeros((1, WIDTH), tl.float32)
    for i in tl.static_range(CHUNKS):
        both_centres += centres[i] * probes[i]
    uncentred_shift = tl.sum(both_centres) * (1 - shift_centring)
    if bounds is not None:
        squares = tl.zeros((1, WIDTH), tl.float32)
        for i in tl.static_range(CHUNKS):
            squares += centres[i] * centres[i]
        centre_size = norm_bound(tl.sum(squares)) * bounds

    slot = tl.program_id(0) * rounds * HEIGHT + tl.arange(0, HEIGHT)
    next_row, row_after = _row(rows, first, slot, count), _row(rows, first, slot + HEIGHT, count)
    ahead = _chunks(matrix + next_row[:, None] * dim + k, k, dim, CHUNKS)
    for turn in range(rounds):
        # The next rows load while these are reduced.
        current, row, next_row = ahead, next_row, row_after
        ahead = _chunks(matrix + next_row[:, None] * dim + k, k, tl.where(turn + 1 < rounds, dim, 0), CHUNKS)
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
        out, errors = codes + slot.to(tl.int64)[:, None] * (DEPTH * code_dim), tl.zeros_like(sizes)
        for i in tl.static_range(CHUNKS):
            rest, place = coded[i] * (1 / step)[:, None], i * WIDTH + k
            if BITS == 6:
                code, place = _six_bit_codes(rest), place // UNIT * (UNIT // 4 * 3) + k % UNIT
                stored = live[:, None] & (place < code_dim) & (k % UNIT < UNIT // 4 * 3)
            else:
                code, stored = nearest(rest), live[:, None] & (place < code_dim)
            tl.store(out + place, code.to(tl.int8), stored)
            rest -= code
            if DEPTH == 2:
                code = nearest(rest * FINE)
                tl.store(out + code_dim + place, code.to(tl.int8), stored)
                rest -= code * (1 / FINE)
            errors += rest * rest
        if bounds is None:
            tl.store(fact + fact_stride * SIZE, tl.sqrt(size), live)
        else:
            tl.store(fact + fact_stride * SIZE, norm_bound(size) + centre_size, live)
            error = norm_bound(tl.sum(errors, 1)) * step + norm_bound(energy) * 2**-18  # with float32's own
            tl.store(fact + fact_stride * ERROR, error, live)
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
    `codes`, the second for what the first loses.
    """
    channels = codes.shape[1] * 8 // min(bits, 8)
    # A thread takes up to six runs of four.
    warps = min(16, max(1 + (bits == 6), 1 << ((channels - 1) // 768).bit_length()))
    width, height = 128 * warps, tiles_for(matrix.device).row_elements // 8192
    rounds = min(8, ceil_div(len(span), 1024))
    _quantize[(ceil_div(len(span), height * rounds),)](
        *(matrix, rows, *frame, codes, facts, facts.shape[1], span.start, len(span)),
        *(matrix.shape[1], codes.shape[1], rounds),
        BITS=min(bits, 8),
        DEPTH=ceil_div(bits, 8),
        HEIGHT=height,
        WIDTH=width,
        CHUNKS=ceil_div(channels, width),
        num_warps=warps,
    )
