"""Products of a few rows with dense or packed matrices, at the speed of reading the matrices."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.decode.stack import tiles
from logitless.decode.stack.layers import Linear
from logitless.decode.stack.operands import load_codes, load_inputs, weights_of
from logitless.decode.stack.overlap import AT_INPUTS, AT_START, AT_SUMS, prefetch, start_next, wait_for_inputs
from logitless.decode.stack.packed import PackedMatrix
from logitless.kernels.launch import kernel
from logitless.kernels.tiles import ceil_div, tiles_for


@triton.jit
def activated(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        steepened = gate
    else:
        steepened = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return gate * tl.sigmoid(steepened)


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


@kernel("count", "handover", "ahead")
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
    ahead: tl.tensor,
    handover: tl.tensor,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
    BITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    ALIGNED: tl.constexpr,
    OVERLAP: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """One matrix's outputs, several matrices' side by side, or the second's gated by the first's."""
    start_next(OVERLAP, handover == AT_START)
    row_tiles = tl.cdiv(count, ROWS)
    tile, part = tl.program_id(0) // row_tiles, tl.program_id(2)
    first_row = tl.program_id(0) % row_tiles * ROWS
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
    rows, wanted = first_row + tl.arange(0, ROWS), tile * COLS + tl.arange(0, COLS)
    cols, first = tl.minimum(wanted, height - 1).to(tl.int64), part * STEPS
    SPAN: tl.constexpr = WARPS * STEP
    WHOLE: tl.constexpr = WIDTH % (STEPS * SPAN) == 0
    if STEPS == 1:  # all of the program's weights can wait on its multiprocessor
        held = load_codes(matrix, cols, first, WIDTH, BITS, STEP, WARPS, WHOLE)
        if ACTIVATION is not None:
            held_up = load_codes(second, cols, first, WIDTH, BITS, STEP, WARPS, WHOLE)
    elif OVERLAP and ALIGNED:
        thread = tl.arange(0, 32 * WARPS)
        col = tile * COLS + thread % 32 * WARPS + thread // 32
        mine = col < tl.minimum(height, (tile + 1) * COLS)
        at = (col.to(tl.int64) * WIDTH + first * SPAN) // (4 if BITS == 4 else 1)
        size = tl.minimum(ahead, tl.minimum(STEPS * SPAN, WIDTH - first * SPAN) * BITS // 8)
        prefetch(matrix + at, tl.where(mine, size, 0))
        if ACTIVATION is not None:
            prefetch(second + at, tl.where(mine, size, 0))
    wait_for_inputs(OVERLAP)
    start_next(OVERLAP, handover == AT_INPUTS)

    total = tl.zeros((WARPS, ROWS, COLS), tl.float32)
    gated = tl.zeros((WARPS, ROWS, COLS), tl.float32)
    for done in tl.range(STEPS, num_stages=STAGES):
        step = first + done
        codes = held if STEPS == 1 else load_codes(matrix, cols, step, WIDTH, BITS, STEP, WARPS, WHOLE)
        inputs = load_inputs(x, rows, count, step, WIDTH, STEP, WARPS, WHOLE)
        total = tl.dot(inputs, weights_of(codes, scales, cols, step, WIDTH, BITS, WHOLE, PTX), total)
        if ACTIVATION is not None:
            codes = held_up if STEPS == 1 else load_codes(second, cols, step, WIDTH, BITS, STEP, WARPS, WHOLE)
            gated = tl.dot(
                inputs, weights_of(codes, second_scales, cols, step, WIDTH, BITS, WHOLE, PTX), gated
            )
    start_next(OVERLAP, handover == AT_SUMS)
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
    step = tiles.WARPS * tile.step
    steps = ceil_div(width, tile.parts * step)
    parts = ceil_div(width, steps * step)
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
        tile.ahead,
        tile.handover,
        WIDTH=width,
        STEPS=steps,
        BITS=bits,
        ACTIVATION=activation,
        ROWS=tile.rows,
        COLS=tile.cols,
        STEP=tile.step,
        WARPS=tiles.WARPS,
        STAGES=tile.stages,
        ALIGNED=aligned,
        maxnreg=168 if steps == 1 else None,  # with a budget, ptxas issues all loads at once
        OVERLAP=overlap,
        PTX=tiles_for(device).ptx,
        num_warps=tiles.WARPS,
        launch_pdl=overlap and chained,
    )
    return out
