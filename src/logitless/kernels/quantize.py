"""Per-row int8 quantization of centred and balanced rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.tiles import ceil_div, tiles_for

_ROUNDS = tl.constexpr(4)


class Frame(NamedTuple):
    """A row x is coded as `(x - centre) * gain`. All three are float32 `[dim]`."""

    centre: Tensor
    gain: Tensor
    probe: Tensor  # the other operand's centre, whose product with `x - centre` stays exact


class RowFacts(NamedTuple):
    """What quantization learns about each row, as float32 vectors."""

    scale: Tensor  # the value of one code step
    shift: Tensor  # (x - centre) @ probe
    spread: Tensor  # the squared norm of x - centre
    energy: Tensor  # the squared norm of what is coded

    @staticmethod
    def empty(rows: int, device: torch.device) -> "RowFacts":
        return RowFacts(*torch.empty(4, rows, dtype=torch.float32, device=device))

    def take(self, span: slice) -> "RowFacts":
        return RowFacts(*(fact[span] for fact in self))


@triton.jit(do_not_specialize=["count"])
def _quantize(
    matrix: tl.tensor,
    rows: tl.tensor,
    centre: tl.tensor,
    gain: tl.tensor,
    probe: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    spreads: tl.tensor,
    energies: tl.tensor,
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
    for turn in range(_ROUNDS):
        slot = (tl.program_id(0) * _ROUNDS + turn) * HEIGHT + tl.arange(0, HEIGHT)
        live = slot < count
        row = tl.maximum(tl.load(rows + slot, live, 0), 0).to(tl.int64)
        x = tl.load(matrix + row[:, None] * dim + k, k < dim, 0.0).to(tl.float32) - centre_row
        tl.store(shifts + slot, tl.sum(x * probe_row, 1), live)
        tl.store(spreads + slot, tl.sum(x * x, 1), live)
        x *= gain_row
        tl.store(energies + slot, tl.sum(x * x, 1), live)
        scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) / 127
        tl.store(scales + slot, scale, live)
        # Adding 1.5 * 2**23 leaves the nearest integer in the low bits, without a slow conversion.
        rounded = (x * (1 / scale)[:, None] + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(codes + slot.to(tl.int64)[:, None] * code_dim + k, rounded, live[:, None] & (k < code_dim))


def quantize(matrix: Tensor, rows: Tensor, frame: Frame, codes: Tensor, facts: RowFacts) -> None:
    """Fill `codes` and `facts` from `matrix[rows]`, reading row -1 as row 0.

    `codes` may be wider than the matrix, up to the next multiple of 16; the excess is zeroed.
    """
    count, code_dim = len(rows), codes.shape[1]
    width = triton.next_power_of_2(code_dim)
    height = max(1, tiles_for(matrix.device).row_elements // width)
    _quantize[(ceil_div(count, height * _ROUNDS.value),)](
        matrix, rows, *frame, codes, *facts, count, matrix.shape[1], code_dim, height, width, num_warps=8
    )
