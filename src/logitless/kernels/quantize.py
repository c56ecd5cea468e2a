"""Per-row int8 quantization of centred and balanced rows."""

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
_ROUNDS = tl.constexpr(8)


class Frame(NamedTuple):
    """A row x is coded as `(x - centre) * gain`. The vectors are float32 `[dim]`."""

    centre: Tensor
    gain: Tensor
    probe: Tensor  # the other operand's centre, whose product with x stays exact
    shift_centring: float
    size_centring: float
    offsets: Tensor | None = None  # one for each row of the matrix


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """The nearest int32. Adding 1.5 * 2**23 leaves it in the low bits, without a slow conversion."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def _row(rows: tl.tensor, slot: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.load(rows + slot, slot < count, 0), 0).to(tl.int64)


@triton.jit
def _chunks(first: tl.tensor, k: tl.tensor, dim: tl.tensor, CHUNKS: tl.constexpr) -> tuple[tl.tensor, ...]:
    chunks = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(CHUNKS):
        chunks = chunks + (tl.load(first + i * k.shape[1], k < dim - i * k.shape[1], 0.0),)  # noqa: RUF005
    return chunks


@kernel("first", "count", "fact_stride")
def _quantize(
    matrix: tl.tensor,
    rows: tl.tensor,
    centre: tl.tensor,
    gain: tl.tensor,
    probe: tl.tensor,
    shift_centring: tl.tensor,
    size_centring: tl.tensor,
    offsets: tl.tensor,
    codes: tl.tensor,
    facts: tl.tensor,
    fact_stride: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    dim: tl.tensor,
    code_dim: tl.tensor,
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

    slot = tl.program_id(0) * _ROUNDS * HEIGHT + tl.arange(0, HEIGHT)
    next_row, row_after = _row(rows + first, slot, count), _row(rows + first, slot + HEIGHT, count)
    ahead = _chunks(matrix + next_row[:, None] * dim + k, k, dim, CHUNKS)
    for turn in range(_ROUNDS):
        # The next rows load while these are reduced.
        current, row, next_row = ahead, next_row, row_after
        ahead = _chunks(matrix + next_row[:, None] * dim + k, k, tl.where(turn + 1 < _ROUNDS, dim, 0), CHUNKS)
        row_after = _row(rows + first, slot + 2 * HEIGHT, count)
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
        tl.store(fact + fact_stride * SIZE, tl.sqrt(tl.sum(sizes, 1)), live)
        tl.store(fact + fact_stride * ENERGY, tl.sum(energies, 1), live)
        out = codes + slot.to(tl.int64)[:, None] * code_dim + k
        for i in tl.static_range(CHUNKS):
            rounded = nearest(coded[i] * (1 / step)[:, None]).to(tl.int8)
            tl.store(out + i * WIDTH, rounded, live[:, None] & (k < code_dim - i * WIDTH))
        slot += HEIGHT


def quantize(matrix: Tensor, rows: Tensor, span: range, frame: Frame, codes: Tensor, facts: Tensor) -> None:
    """Code `matrix[rows[span]]` into the top of `codes` and `facts[:, span]`. A negative row reads row 0.

    `codes` may be wider than the matrix, up to the next multiple of 16; the excess is zeroed.
    """
    code_dim = codes.shape[1]
    warps = min(16, 1 << ((code_dim - 1) // 768).bit_length())  # a thread takes up to six runs of four
    width, height = 128 * warps, tiles_for(matrix.device).row_elements // 8192
    _quantize[(ceil_div(len(span), height * _ROUNDS.value),)](
        *(matrix, rows, *frame, codes, facts, facts.shape[1], span.start, len(span)),
        *(matrix.shape[1], code_dim),
        HEIGHT=height,
        WIDTH=width,
        CHUNKS=ceil_div(code_dim, width),
        num_warps=warps,
    )
