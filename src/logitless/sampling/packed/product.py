"""Products of codes, what they stand for, and how far from the truth that can be."""

import triton
import triton.language as tl

from logitless.kernels.quantize import ENERGY, ERROR, SHIFT, SIZE, STEP, UNIT, norm_bound
from logitless.sampling.gumbel_kernels import TILE

_PLANE = tl.constexpr(UNIT // 4)


@triton.jit
def _fourth_plane(first: tl.tensor, second: tl.tensor, third: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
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
def coded_value(
    total: tl.tensor, down: tl.tensor, down_stride: tl.tensor, across: tl.tensor, across_stride: tl.tensor
) -> tl.tensor:
    """The products that a tile of sums of codes stands for, given the facts along each of its axes."""
    value = (
        total * tl.load(down + down_stride * STEP)[:, None] * tl.load(across + across_stride * STEP)[None, :]
    )
    return (
        value
        + tl.load(down + down_stride * SHIFT)[:, None]
        + tl.load(across + across_stride * SHIFT)[None, :]
    )


@triton.jit
def norms_of(facts: tl.tensor, stride: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Bounds on the norms of what the codes lose, of what was coded, and of the row as it was given."""
    coded = norm_bound(tl.load(facts + stride * ENERGY))
    return tl.load(facts + stride * ERROR), coded, tl.load(facts + stride * SIZE)


@triton.jit
def radius_of(entry: tl.tuple, row: tl.tuple, rounding: tl.tensor) -> tl.tensor:
    """How far an exact product can be from its coded value, given both operands' `norms_of`."""
    return entry[0] * (row[1] + row[0]) + entry[1] * row[0] + entry[2] * (row[2] * rounding)


@triton.jit
def with_lane(value: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """A finite value whose last bits are its lane, so that a maximum also says where it is."""
    return ((value.to(tl.int32, bitcast=True) & -TILE) | lane).to(tl.float32, bitcast=True)


@triton.jit
def six_bit_product(
    codes: tl.tensor,
    entries: tl.tensor,
    hidden_codes: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    PTX: tl.constexpr,
) -> tl.tensor:
    """`tile_product` for six-bit entries, whose fourth plane is restored on the way."""
    k, units = tl.arange(0, _PLANE), channels // UNIT
    left = codes + entries.to(tl.int64)[:, None] * (units * 3 * _PLANE) + k[None, :]
    right = hidden_codes + rows[None, :] * channels + k[:, None]
    total = tl.zeros((entries.shape[0], rows.shape[0]), tl.int32)
    for unit in range(units):
        own = left + unit * 3 * _PLANE
        first, second, third = tl.load(own), tl.load(own + _PLANE), tl.load(own + 2 * _PLANE)
        planes = first, second, third, _fourth_plane(first, second, third, PTX)
        for plane in tl.static_range(4):
            other = tl.load(right + unit * UNIT + plane * _PLANE)
            total = tl.dot(planes[plane], other, total, out_dtype=tl.int32)
    return total
