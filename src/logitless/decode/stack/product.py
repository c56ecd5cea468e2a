"""Products of a few rows with dense or packed matrices, at the speed of reading the matrices."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.decode.stack import tiles
from logitless.decode.stack.layers import Linear
from logitless.decode.stack.overlap import prefetch, start_next, wait_for_inputs
from logitless.decode.stack.packed import PackedMatrix
from logitless.kernels.launch import kernel
from logitless.kernels.tiles import ceil_div, round_up, tiles_for


@triton.jit
def activated(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        steepened = gate
    else:
        steepened = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return gate * tl.sigmoid(steepened)


@triton.jit
def _nibble_weights(words: tl.tensor, scales: tl.tensor, PLACE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        # Under the exponent of 128, a nibble is the bfloat16 128 + nibble. Two are made at once.
        weights = tl.inline_asm_elementwise(
            "{ .reg .b32 t, one, low, zero; mov.b32 one, 0x3F803F80; mov.b32 low, 0xC308C308; "
            "mov.b32 zero, 0x80008000; shr.b32 t, $1, "
            + ("0" if PLACE == 0 else "4" if PLACE == 1 else "8" if PLACE == 2 else "12")
            + "; lop3.b32 t, t, 0x000F000F, 0x43004300, 0xEA; "
            "fma.rn.bf16x2 t, t, one, low; fma.rn.bf16x2 $0, t, $2, zero; }",
            "=r,r,r",
            [words, scales],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        weights = (((words >> 4 * PLACE & 15) - 8).to(tl.float32) * scales.to(tl.float32)).to(tl.bfloat16)
    return weights


@triton.jit
def _stretch(
    matrix: tl.tensor,
    cols: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    WARPS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """`[warps, step, cols]` entries from `start` on: each warp takes a stretch of its own."""
    k = start + tl.arange(0, WARPS)[:, None, None] * STEP + tl.arange(0, STEP)[None, :, None]
    return tl.load(matrix + cols[None, None, :] * WIDTH + k, (k < WIDTH) | WHOLE, 0)


@triton.jit
def _add_products(
    total: tl.tensor,
    inputs: tl.tensor,
    live: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    cols: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    WHOLE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    WARPS: tl.constexpr = codes.shape[0]
    STEP: tl.constexpr = codes.shape[1] * (4 if BITS == 4 else 1)
    firsts, entry = start + tl.arange(0, WARPS)[:, None, None] * STEP, tl.arange(0, codes.shape[1])
    if BITS == 4:
        steps = _stretch(scales, cols, start // 32, WIDTH // 32, STEP // 32, WARPS, WHOLE)
        steps = tl.broadcast_to(steps[:, :, None, :], (WARPS, STEP // 32, 8, codes.shape[2]))
        for place in tl.static_range(4):
            k = firsts + (entry // 8 * 32 + 8 * place + entry % 8)[None, None, :]
            left = tl.load(inputs + k, live & ((k < WIDTH) | WHOLE), 0)
            total = tl.dot(left, _nibble_weights(codes, steps.reshape(codes.shape), place, PTX), total)
    else:
        k = firsts + entry[None, None, :]
        left = tl.load(inputs + k, live & ((k < WIDTH) | WHOLE), 0)
        total = tl.dot(left, codes.to(left.dtype), total)
    return total


@triton.jit
def _finished(
    total: tl.tensor, scales: tl.tensor, bias: tl.tensor, cols: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    sums = tl.sum(total, 0)
    if BITS == 8:
        sums *= tl.load(scales + cols).to(tl.float32)[None, :]
    if bias is not None:
        sums += tl.load(bias + cols, tl.program_id(2) == 0, 0).to(tl.float32)[None, :]
    return sums


@triton.jit
def _chosen(which: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(which == 0, first, tl.where(which == 1, second, third))


@kernel("count")
def multiply(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    second: tl.tensor,
    second_scales: tl.tensor,
    second_bias: tl.tensor,
    third: tl.tensor,
    third_scales: tl.tensor,
    third_bias: tl.tensor,
    height: tl.tensor,
    later_height: tl.tensor,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,
    BITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """One matrix's outputs, several matrices' side by side, or the second's gated by the first's."""
    start_next(OVERLAP and EARLY)
    row_tiles = tl.cdiv(count, ROWS)
    tile, part = tl.program_id(0) // row_tiles, tl.program_id(2)
    rows = tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)
    if third is not None:
        first_tiles, later_tiles = tl.cdiv(height, COLS), tl.cdiv(later_height, COLS)
        which = (tile >= first_tiles).to(tl.int32) + (tile >= first_tiles + later_tiles).to(tl.int32)
        tile -= _chosen(which, 0, first_tiles, first_tiles + later_tiles)
        out += _chosen(which, 0, height, height + later_height)
        height = tl.where(which == 0, height, later_height)
        matrix = _chosen(which, matrix, second, third)
        if scales is not None:
            scales = _chosen(which, scales, second_scales, third_scales)
        if bias is not None:
            bias = _chosen(which, bias, second_bias, third_bias)
    wanted = tile * COLS + tl.arange(0, COLS)
    cols = tl.minimum(wanted, height - 1).to(tl.int64)

    WHOLE: tl.constexpr = WIDTH % SHARE == 0
    PACK: tl.constexpr = 4 if BITS == 4 else 1
    HELD: tl.constexpr = SHARE == WARPS * STEP  # all of the program's weights wait in registers
    if HELD:
        held = _stretch(matrix, cols, part * (SHARE // PACK), WIDTH // PACK, STEP // PACK, WARPS, WHOLE)
        if ACTIVATION is not None:
            second_held = _stretch(second, cols, 0, WIDTH // PACK, STEP // PACK, WARPS, WHOLE)
    elif OVERLAP and AHEAD > 0:
        thread = tl.arange(0, 32 * WARPS)
        col = tile * COLS + thread % 32 * WARPS + thread // 32
        size = tl.minimum(AHEAD, (WIDTH - part * SHARE) * BITS // 8)
        size = tl.where(col < tl.minimum(height, (tile + 1) * COLS), size, 0)
        at = (col.to(tl.int64) * WIDTH + part * SHARE) // PACK
        prefetch(matrix + at, size)
        if ACTIVATION is not None:
            prefetch(second + at, size)
    wait_for_inputs(OVERLAP)
    start_next(OVERLAP and not EARLY)

    inputs, live = x + rows.to(tl.int64)[None, :, None] * WIDTH, (rows < count)[None, :, None]
    total = tl.zeros((WARPS, ROWS, COLS), tl.float32)
    gated = tl.zeros((WARPS, ROWS, COLS), tl.float32)
    for step in tl.range(SHARE // (WARPS * STEP), num_stages=STAGES):
        start = (part * (SHARE // (WARPS * STEP)) + step) * (WARPS * STEP)
        codes = (
            held if HELD else _stretch(matrix, cols, start // PACK, WIDTH // PACK, STEP // PACK, WARPS, WHOLE)
        )
        total = _add_products(total, inputs, live, codes, scales, cols, start, WIDTH, BITS, WHOLE, PTX)
        if ACTIVATION is not None:
            codes = (
                second_held
                if HELD
                else _stretch(second, cols, start // PACK, WIDTH // PACK, STEP // PACK, WARPS, WHOLE)
            )
            gated = _add_products(
                gated, inputs, live, codes, second_scales, cols, start, WIDTH, BITS, WHOLE, PTX
            )
    sums = _finished(total, scales, bias, cols, BITS)
    if ACTIVATION is not None:
        sums = activated(sums, ACTIVATION) * _finished(gated, second_scales, second_bias, cols, BITS)
    at = (part * count + rows).to(tl.int64)[:, None] * outputs + wanted[None, :]
    tl.store(out + at, sums, (rows < count)[:, None] & (wanted < height)[None, :])


def product(
    x: Tensor,
    linears: Sequence[Linear],
    dtype: torch.dtype,
    *,
    activation: str | None = None,
    divisible: bool = False,
    chained: bool = True,
    tile: tiles.ProductTile | None = None,
) -> Tensor:
    """`[parts, rows, outputs]` for contiguous `[rows, width]`. There is one part unless `divisible`.

    Give a gate and what it gates, or up to three linears of which all but the first have one shape.
    Unless `chained`, the kernel starts only when earlier ones have ended.
    """
    (count, width), device = x.shape, x.device
    operands: list[Tensor | None] = []
    bits = 16
    for matrix, bias in linears:
        if isinstance(matrix, PackedMatrix):
            bits = matrix.bits
            operands += matrix.codes, matrix.scales, bias
        else:
            operands += matrix, None, bias
    height = linears[0].matrix.shape[0]
    later = 0 if activation else len(linears) - 1
    later_height = linears[1].matrix.shape[0] if later else 0
    if later == 1:
        operands += operands[3:]
    outputs = height + later * later_height
    aligned = width * bits % 128 == 0 and all(m is not None and m.data_ptr() % 16 == 0 for m in operands[::3])
    tile = tile or tiles.product_tile(device, count, outputs, width, bits, activation is not None, divisible)
    share = round_up(ceil_div(width, tile.parts), tile.warps * tile.step)
    parts = ceil_div(width, share)
    out = torch.empty(parts, count, outputs, dtype=dtype, device=device)
    col_tiles = ceil_div(height, tile.cols) + later * ceil_div(later_height, tile.cols)
    overlap = tiles.overlaps(device)
    multiply[col_tiles * ceil_div(count, tile.rows), 1, parts](
        x,
        out,
        count,
        *operands,
        *[None] * (9 - len(operands)),
        height,
        later_height,
        outputs,
        WIDTH=width,
        SHARE=share,
        BITS=bits,
        ACTIVATION=activation,
        ROWS=tile.rows,
        COLS=tile.cols,
        STEP=tile.step,
        WARPS=tile.warps,
        STAGES=tile.stages,
        AHEAD=tile.ahead if aligned else 0,
        EARLY=tile.early,
        OVERLAP=overlap,
        PTX=tiles_for(device).ptx,
        num_warps=tile.warps,
        launch_pdl=overlap and chained,
    )
    return out
