"""Codes to the dense weights that a product reads."""

from functools import cache

import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.tiles import ceil_div, power_of_two


@kernel("rows")
def _expand(
    codes: tl.tensor,
    scales: tl.tensor,
    dense: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    TICKS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A thread writes eight weights, whose 48 bits lie in two neighbouring words."""
    across = tl.cdiv(width, 8 * LANES)
    thread, place = tl.arange(0, ROWS * LANES), tl.arange(0, 8)[None, :]
    row = (tl.program_id(0) // across * ROWS + thread // LANES).to(tl.int64)
    eight = tl.program_id(0) % across * LANES + thread % LANES
    inside = (row < rows) & (8 * eight < width)
    words = codes.to(tl.pointer_type(tl.int32)) + row * (3 * tl.cdiv(width, 16)) + 3 * eight // 2
    a, b = tl.load(words, inside).to(tl.uint32), tl.load(words + 1, inside).to(tl.uint32)
    low = tl.where(eight % 2 == 0, a, a >> 16 | b << 16)
    high = tl.where(eight % 2 == 0, a >> 24 | b << 8, b >> 8)
    shift = place % 4 * 6
    code = (tl.where(place < 4, low[:, None], high[:, None]) & 63 << shift).to(tl.int32)
    scale = tl.load(scales + row, inside)[:, None]
    weight = tl.where(
        code < 2 * TICKS - 1 << shift, -scale, tl.where(code < 4 * TICKS - 2 << shift, 0.0, scale)
    )
    column = 8 * eight[:, None] + place
    tl.store(dense + row[:, None] * width + column, weight, inside[:, None] & (column < width))


@cache
def _layout(rows: int, width: int) -> tuple[int, dict[str, int]]:
    lanes = min(power_of_two(ceil_div(width, 8)), 64)
    height = 256 // lanes
    return ceil_div(rows, height) * ceil_div(width, 8 * lanes), {"ROWS": height, "LANES": lanes}


def expand(codes: Tensor, scale: Tensor, ticks: int, dense: Tensor) -> None:
    rows, width = scale.numel(), dense.shape[-1]
    programs, shape = _layout(rows, width)
    _expand[(programs,)](codes, scale, dense, rows, width, TICKS=ticks, **shape)
