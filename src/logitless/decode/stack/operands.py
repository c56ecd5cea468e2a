"""Loading one step of a product. Each warp takes a stretch of the inputs, so the first axis is the warp."""

import triton
import triton.language as tl


@triton.jit
def load_inputs(
    x: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    WARPS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """`[warps, rows, STEP]`. `WHOLE` promises that no step reaches past the width."""
    k = (step * WARPS + tl.arange(0, WARPS)[:, None, None]) * STEP + tl.arange(0, STEP)[None, None, :]
    inside = (rows < count)[None, :, None] & ((k < WIDTH) | WHOLE)
    return tl.load(x + rows.to(tl.int64)[None, :, None] * WIDTH + k, inside, 0)


@triton.jit
def load_codes(
    matrix: tl.tensor,
    cols: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
    WARPS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """`[warps, entries, cols]` of a matrix, as they are stored."""
    PACK: tl.constexpr = 4 if BITS == 4 else 1
    return _stretches(matrix, cols, step, WIDTH // PACK, STEP // PACK, WARPS, WHOLE)


@triton.jit
def add_products(
    total: tl.tensor,
    inputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    cols: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    WHOLE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Add to `[warps, rows, cols]` sums. The scales of 8-bit rows are left for later."""
    if BITS == 4:
        WARPS: tl.constexpr = codes.shape[0]
        GROUPS: tl.constexpr = codes.shape[1] // 8
        ROWS: tl.constexpr = inputs.shape[1]
        units = _stretches(scales, cols, step, WIDTH // 32, GROUPS, WARPS, WHOLE)[:, :, None, :]
        units = units.broadcast_to(WARPS, GROUPS, 8, codes.shape[2]).reshape(codes.shape)
        by_nibble = inputs.reshape(WARPS, ROWS, GROUPS, 2, 2, 8).permute(0, 1, 2, 5, 3, 4)
        evens, odds = by_nibble.reshape(WARPS, ROWS, GROUPS * 8, 2, 2).split()
        first, third = evens.split()
        second, fourth = odds.split()
        total = tl.dot(first, _nibbles(codes, units, 0, PTX), total)
        total = tl.dot(second, _nibbles(codes, units, 4, PTX), total)
        total = tl.dot(third, _nibbles(codes, units, 8, PTX), total)
        total = tl.dot(fourth, _nibbles(codes, units, 12, PTX), total)
    else:
        total = tl.dot(inputs, codes.to(inputs.dtype), total)
    return total


@triton.jit
def _stretches(
    matrix: tl.tensor,
    cols: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    WARPS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    k = (step * WARPS + tl.arange(0, WARPS)[:, None, None]) * STEP + tl.arange(0, STEP)[None, :, None]
    return tl.load(matrix + cols[None, None, :] * WIDTH + k, (k < WIDTH) | WHOLE, 0)


@triton.jit
def _nibbles(words: tl.tensor, units: tl.tensor, SHIFT: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        # Under the exponent of 128, a nibble is the bfloat16 128 + nibble. Two neighbours are made at once.
        weights = tl.inline_asm_elementwise(
            "{ .reg .b32 t, one, low, zero; mov.b32 one, 0x3F803F80; mov.b32 low, 0xC308C308; "
            f"mov.b32 zero, 0x80008000; shr.b32 t, $1, {SHIFT}; "
            "lop3.b32 t, t, 0x000F000F, 0x43004300, 0xEA; "
            "fma.rn.bf16x2 t, t, one, low; fma.rn.bf16x2 $0, t, $2, zero; }",
            "=r,r,r",
            [words, units],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        weights = (((words >> SHIFT & 15) - 8).to(tl.float32) * units.to(tl.float32)).to(tl.bfloat16)
    return weights
