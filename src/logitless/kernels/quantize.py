"""Per-row int8 quantization of centred and balanced rows."""

from typing import NamedTuple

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
_ROUNDS, _SPLIT, _WARPS = 4, 1, 8


class Frame(NamedTuple):
    """A row x is coded as `(x - centre) * gain`. The vectors are float32 `[dim]`."""

    centre: Tensor
    gain: Tensor
    probe: Tensor  # the other operand's centre, whose product with x stays exact
    shift_centring: float
    size_centring: float
    offsets: Tensor | None = None  # one for each row of the matrix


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
    ROUNDS: tl.constexpr,
) -> None:
    k = tl.arange(0, WIDTH)[None, :]
    centre_row = tl.load(centre + k, k < dim, 0.0)
    gain_row = tl.load(gain + k, k < dim, 0.0)
    probe_row = tl.load(probe + k, k < dim, 0.0)
    uncentred_shift = tl.sum(centre_row * probe_row) * (1 - shift_centring)
    for turn in range(ROUNDS):
        slot = (tl.program_id(0) * ROUNDS + turn) * HEIGHT + tl.arange(0, HEIGHT)
        live, fact = slot < count, facts + first + slot
        row = tl.maximum(tl.load(rows + first + slot, live, 0), 0).to(tl.int64)
        x = tl.load(matrix + row[:, None] * dim + k, k < dim, 0.0).to(tl.float32)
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


def quantize(matrix: Tensor, rows: Tensor, span: range, frame: Frame, codes: Tensor, facts: Tensor) -> None:
    """Code `matrix[rows[span]]` into the top of `codes` and `facts[:, span]`. A negative row reads row 0.

    `codes` may be wider than the matrix, up to the next multiple of 16; the excess is zeroed.
    """
    code_dim = codes.shape[1]
    width = 1 << (code_dim - 1).bit_length()
    height = max(1, tiles_for(matrix.device).row_elements // _SPLIT // width)
    _quantize[(ceil_div(len(span), height * _ROUNDS),)](
        *(matrix, rows, *frame, codes, facts, facts.shape[1], span.start, len(span)),
        *(matrix.shape[1], code_dim),
        HEIGHT=height,
        WIDTH=width,
        ROUNDS=_ROUNDS,
        num_warps=_WARPS,
    )
