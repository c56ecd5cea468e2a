"""Products of codes, what they stand for, and how far from the truth that can be."""

import triton
import triton.language as tl

from logitless.sampling.gumbel_kernels import TILE
from logitless.sampling.layout import Codes
from logitless.sampling.packed.codes import ERROR, RAW, SHIFT, SIZE, STEP, UNIT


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
def radius_of(
    error: tl.tensor, size: tl.tensor, raw: tl.tensor, row_facts: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """How far an exact product can be from its coded value, given an entry's facts."""
    radius = error * tl.load(row_facts + stride * SIZE) + size * tl.load(row_facts + stride * ERROR)
    return radius + raw * tl.load(row_facts + stride * RAW)


@triton.jit
def with_lane(value: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """A finite value whose last bits are its lane, so that a maximum also says where it is."""
    return ((value.to(tl.int32, bitcast=True) & -TILE) | lane).to(tl.float32, bitcast=True)


@triton.jit
def _plane(
    codes: tl.tensor, index: tl.tensor, HEIGHT: tl.constexpr, PLANE: tl.constexpr, DESCRIBED: tl.constexpr
) -> tl.tensor:
    if DESCRIBED:
        plane = codes.load([index * HEIGHT, 0])
    else:
        within = tl.arange(0, HEIGHT)[:, None] * PLANE + tl.arange(0, PLANE)[None, :]
        plane = tl.load(codes + tl.cast(index, tl.int64) * (HEIGHT * PLANE) + within)
    return plane


@triton.jit
def _add_product(
    total: tl.tensor, entries: tl.tensor, rows: tl.tensor, ENTRIES_DOWN: tl.constexpr
) -> tl.tensor:
    if ENTRIES_DOWN:
        total = tl.dot(entries, rows.T, total, out_dtype=tl.int32)
    else:
        total = tl.dot(rows, entries.T, total, out_dtype=tl.int32)
    return total


@triton.jit
def coded_product(
    codes: tl.tensor,
    tile: tl.tensor,
    hidden_codes: tl.tensor,
    block: tl.tensor,
    units: tl.tensor,
    BITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    ENTRIES_DOWN: tl.constexpr,
    DESCRIBED: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Sums of products of codes, for a tile of entries and a block of `HEIGHT` coded rows."""
    total = tl.zeros((TILE, HEIGHT) if ENTRIES_DOWN else (HEIGHT, TILE), tl.int32)
    if BITS == 8:
        for plane in range(units * 2):
            entries = _plane(codes, tile * units * 2 + plane, TILE, UNIT // 2, DESCRIBED)
            rows = _plane(hidden_codes, block * units * 2 + plane, HEIGHT, UNIT // 2, DESCRIBED)
            total = _add_product(total, entries, rows, ENTRIES_DOWN)
    else:
        for unit in range(units):
            first = _plane(codes, (tile * units + unit) * 3, TILE, UNIT // 4, DESCRIBED)
            second = _plane(codes, (tile * units + unit) * 3 + 1, TILE, UNIT // 4, DESCRIBED)
            third = _plane(codes, (tile * units + unit) * 3 + 2, TILE, UNIT // 4, DESCRIBED)
            planes = first, second, third, _fourth_plane(first, second, third, PTX)
            for plane in tl.static_range(4):
                rows = _plane(hidden_codes, (block * units + unit) * 4 + plane, HEIGHT, UNIT // 4, DESCRIBED)
                total = _add_product(total, planes[plane], rows, ENTRIES_DOWN)
    return total.to(tl.float32)


def stage_bytes(packed: Codes, height: int) -> int:
    """The shared memory that one step of `coded_product` loads."""
    return (
        (TILE.value + height) * packed.width
        if packed.bits == 8
        else (TILE.value * 3 + height * 4) * packed.width
    )
