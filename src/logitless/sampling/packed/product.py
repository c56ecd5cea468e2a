"""Products of codes, what they stand for, and how far from the truth that can be."""

import triton
import triton.language as tl

from logitless.kernels.product import tile_product
from logitless.kernels.quantize import ERROR, NORM, SHIFT, SIZE, STEP
from logitless.sampling.gumbel_kernels import TILE

PLANE = tl.constexpr(128)  # channels of eight bits; half as many of six


@triton.jit
def _last_quarter(first: tl.tensor, second: tl.tensor, third: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:  # four codes an instruction
        codes = tl.inline_asm_elementwise(
            "{ .reg .b32 a, b, c;"
            "shl.b32 a, $1, 6; shl.b32 b, $2, 4; shl.b32 c, $3, 2; and.b32 a, a, 0xC0C0C0C0;"
            "lop3.b32 a, a, b, 0x30303030, 0xF8; lop3.b32 $0, a, c, 0x0C0C0C0C, 0xF8; }",
            "=r,r,r,r",
            [first, second, third],
            tl.int8,
            is_pure=True,
            pack=4,
        )
    else:
        codes = (first << 6) | ((second & 3) << 4) | ((third & 3) << 2)
    return codes


@triton.jit
def scales_of(facts: tl.tensor, stride: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The value of a code's step, and the term that is not coded."""
    return tl.load(facts + stride * STEP), tl.load(facts + stride * SHIFT)


@triton.jit
def norms_of(facts: tl.tensor, stride: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Bounds on what the codes lose, on what was coded, and on the row as it was given."""
    return tl.load(facts + stride * ERROR), tl.load(facts + stride * NORM), tl.load(facts + stride * SIZE)


@triton.jit
def radius_of(entry: tl.tuple, row: tl.tuple, rounding: tl.tensor) -> tl.tensor:
    """How far an exact product can be from its coded value, given both operands' `norms_of`."""
    return entry[0] * (row[1] + row[0]) + entry[1] * row[0] + entry[2] * (row[2] * rounding)


@triton.jit
def with_lane(value: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """A finite value whose last bits are its lane, so that a maximum also says where it is."""
    return ((value.to(tl.int32, bitcast=True) & -TILE) | lane).to(tl.float32, bitcast=True)


@triton.jit
def coded_product(
    codes: tl.tensor,
    tile: tl.tensor,
    hidden_codes: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BITS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Sums of products of codes, for a tile of entries down and these rows of codes across."""
    total, lane = tl.zeros((TILE, rows.shape[0]), tl.int32), tl.arange(0, TILE)
    if BITS == 8:
        planes = channels // PLANE
        for plane in range(planes):
            entries, own = (tile * planes + plane) * TILE + lane, rows * planes + plane
            total = tile_product(
                codes, entries, hidden_codes, own, PLANE, rows.shape[0], PLANE, False, tl.int32, total
            )
    else:
        WIDTH: tl.constexpr = PLANE // 2
        k, planes = tl.arange(0, WIDTH), channels // (4 * WIDTH)
        left = codes + tile.to(tl.int64) * planes * (3 * TILE * WIDTH) + lane[:, None] * WIDTH + k[None, :]
        right = hidden_codes + rows[None, :] * channels + k[:, None]
        for plane in range(planes):
            own = left + plane * (3 * TILE * WIDTH)
            first, second, third = tl.load(own), tl.load(own + TILE * WIDTH), tl.load(own + 2 * TILE * WIDTH)
            quarters = first, second, third, _last_quarter(first, second, third, PTX)
            for quarter in tl.static_range(4):
                other = tl.load(right + (quarter * planes + plane) * WIDTH)
                total = tl.dot(quarters[quarter], other, total, out_dtype=tl.int32)
    return total
