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
def _row(rows: tl.tensor, slot: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.load(rows + slot, slot < count, 0), 0).to(tl.int64)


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
) -> None:
    k = tl.arange(0, WIDTH)[None, :]
    centre_row = tl.load(centre + k, k < dim, 0.0)
    gain_row = tl.load(gain + k, k < dim, 0.0)
    probe_row = tl.load(probe + k, k < dim, 0.0)
    uncentred_shift = tl.sum(centre_row * probe_row) * (1 - shift_centring)
    slot = tl.program_id(0) * _ROUNDS * HEIGHT + tl.arange(0, HEIGHT)
    next_row = _row(rows + first, slot, count)
    ahead = tl.load(matrix + next_row[:, None] * dim + k, k < dim, 0.0)
    row_after = _row(rows + first, slot + HEIGHT, count)
    for turn in range(_ROUNDS):
        # The next rows load while these are reduced.
        x, row, next_row = ahead.to(tl.float32), next_row, row_after
        ahead = tl.load(matrix + next_row[:, None] * dim + k, (k < dim) & (turn + 1 < _ROUNDS), 0.0)
        row_after = _row(rows + first, slot + 2 * HEIGHT, count)
        live, fact = slot < count, facts + first + slot
        sized = x - centre_row * size_centring
        tl.store(fact + fact_stride * SIZE, tl.sqrt(tl.sum(sized * sized, 1)), live)
        x -= centre_row
        shift = tl.sum(x * probe_row, 1) + uncentred_shift
        if offsets is not None:
            shift += tl.load(offsets + row).to(tl.float32)
        tl.store(fact + fact_stride * SHIFT, shift, live)
        x *= gain_row
        tl.store(fact + fact_stride * ENERGY, tl.sum(x * x, 1), live)
        step = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) / 127
        tl.store(fact + fact_stride * STEP, step, live)
        # Adding 1.5 * 2**23 leaves the nearest integer in the low bits, without a slow conversion.
        rounded = (x * (1 / step)[:, None] + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(codes + slot.to(tl.int64)[:, None] * code_dim + k, rounded, live[:, None] & (k < code_dim))
        slot += HEIGHT


def quantize(matrix: Tensor, rows: Tensor, span: range, frame: Frame, codes: Tensor, facts: Tensor) -> None:
    """Code `matrix[rows[span]]` into the top of `codes` and `facts[:, span]`. A negative row reads row 0.

    `codes` may be wider than the matrix, up to the next multiple of 16; the excess is zeroed.
    """
    code_dim = codes.shape[1]
    width = 1 << (code_dim - 1).bit_length()
    height = max(1, tiles_for(matrix.device).row_elements // 4 // width)
    _quantize[(ceil_div(len(span), height * _ROUNDS.value),)](
        *(matrix, rows, *frame, codes, facts, facts.shape[1], span.start, len(span)),
        *(matrix.shape[1], code_dim),
        HEIGHT=height,
        WIDTH=width,
        num_warps=min(16, max(4, width // 512)),
    )
