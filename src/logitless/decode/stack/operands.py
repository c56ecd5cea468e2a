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
def weights_of(
    codes: tl.tensor,
    scales: tl.tensor,
    cols: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    WHOLE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """`[warps, STEP, cols]`. The scales of 8-bit rows are left for the sums."""
    if BITS == 4:
        WARPS: tl.constexpr = codes.shape[0]
        GROUPS: tl.constexpr = codes.shape[1] // 8
        COLS: tl.constexpr = codes.shape[2]
        SPREAD: tl.constexpr = (WARPS, GROUPS, 4, 8, COLS)
        FLAT: tl.constexpr = (WARPS, GROUPS * 32, COLS)
        words = codes.reshape(WARPS, GROUPS, 1, 8, COLS).broadcast_to(SPREAD).reshape(FLAT)
        units = _stretches(scales, cols, step, WIDTH // 32, GROUPS, WARPS, WHOLE)
        units = units.reshape(WARPS, GROUPS, 1, 1, COLS).broadcast_to(SPREAD).reshape(FLAT)
        # A load that never happens. Triton unpacks in registers only what comes from loads and constants.
        nibble = tl.arange(0, 4)
        shifts = tl.load(scales.cast(tl.pointer_type(tl.int16)) + nibble, tl.program_id(0) < 0, 4 * nibble)
        weights = _nibbles(
            words, shifts.reshape(1, 1, 4, 1, 1).broadcast_to(SPREAD).reshape(FLAT), units, PTX
        )
    elif BITS == 8:
        weights = codes.to(tl.bfloat16)
    else:
        weights = codes
    return weights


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
def _nibbles(words: tl.tensor, shifts: tl.tensor, units: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        # Under the exponent of 128, a nibble is the bfloat16 128 + nibble. Two neighbours are made at once.
        weights = tl.inline_asm_elementwise(
            "{ .reg .b32 t, one, low, zero; mov.b32 one, 0x3F803F80; mov.b32 low, 0xC308C308; "
            "mov.b32 zero, 0x80008000; and.b32 t, $2, 15; shr.b32 t, $1, t; "
            "lop3.b32 t, t, 0x000F000F, 0x43004300, 0xEA; "
            "fma.rn.bf16x2 t, t, one, low; fma.rn.bf16x2 $0, t, $3, zero; }",
            "=r,r,r,r",
            [words, shifts, units],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        weights = (((words >> shifts & 15) - 8).to(tl.float32) * units.to(tl.float32)).to(tl.bfloat16)
    return weights
