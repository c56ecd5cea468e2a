"""The low-bit pass over a canvas. A cell is one row's share of one tile of entries.

Each cell keeps its best coded logit, its mass, and a bound on its coding error. Each entry keeps four bits:
how many rungs it lies below its cell's best.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.product import LOG2E, ROWS, operand, tanh
from logitless.kernels.quantize import nearest
from logitless.kernels.softmax import LOWEST
from logitless.kernels.tiles import tiles_for
from logitless.sampling.draw_kernels import nan_first
from logitless.sampling.gumbel_kernels import TILE
from logitless.sampling.layout import Codes
from logitless.sampling.packed.codes import ERROR, RAW, SIZE, code_hidden
from logitless.sampling.packed.product import coded_product, coded_value, radius_of, stage_bytes, with_lane
from logitless.sampling.settings import coldness_of

RUNG = tl.constexpr(1.5)  # in nats; an entry is within half a rung of its number, or below the last


class Cells(NamedTuple):
    facts: (
        Tensor  # [3, rows, tiles]: best logit with its lane, mass relative to that, and its products' radius
    )
    rungs: Tensor  # [tiles, rows, TILE / 2] bytes


@triton.jit
def _quick_tanh(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Within 2**-11."""
    if PTX:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = tanh(x)
    return result


@kernel("rows", "vocab", "blocks", "units")
def _screen_canvas(
    facts: tl.tensor,
    codes: tl.tensor,
    hidden_codes: tl.tensor,
    hidden_facts: tl.tensor,
    settings: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    blocks: tl.tensor,
    units: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    cells: tl.tensor,
    rungs: tl.tensor,
    BITS: tl.constexpr,
    DESCRIBED: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    tile, block, tiles = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.cdiv(vocab, TILE)
    slot, lane = block * ROWS + tl.arange(0, ROWS), tl.arange(0, TILE)
    row, entry, padded = tl.minimum(slot, rows - 1), tile * TILE + lane, tiles * TILE
    cell, live = cells + slot * tiles + tile, slot < rows
    radius = radius_of(
        tl.max(nan_first(tl.load(facts + padded * ERROR + entry))),
        tl.max(nan_first(tl.load(facts + padded * SIZE + entry))),
        tl.max(nan_first(tl.load(facts + padded * RAW + entry))),
        hidden_facts + row,
        blocks * ROWS,
    )
    tl.store(cell + 2 * rows * tiles, radius, live)
    total = coded_product(codes, tile, hidden_codes, block, units, BITS, ROWS, False, DESCRIBED, PTX)
    logits = coded_value(total, hidden_facts + row, blocks * ROWS, facts + entry, padded)
    if bias is not None:
        logits += tl.load(bias + entry, entry < vocab, 0.0).to(tl.float32)[None, :]
    if softcap is not None:
        logits, unit = _quick_tanh(logits * (scale / softcap), PTX), softcap
    else:
        logits, unit = tl.maximum(logits * scale, LOWEST), 1.0
    logits = tl.where(entry[None, :] < vocab, logits, LOWEST)
    best = tl.max(with_lane(logits, lane[None, :]), 1)
    stretch = coldness_of(settings, row) * (unit * LOG2E)
    # Raised past the bits that its lane took, so that nothing lies above it.
    scaled = tl.fma(logits, stretch[:, None], -((best + tl.abs(best) * 2**-15) * stretch)[:, None])
    tl.store(cell, with_lane(best * unit, best.to(tl.int32, bitcast=True) & (TILE - 1)), live)
    tl.store(cell + rows * tiles, tl.sum(tl.exp2(scaled), 1), live)
    rung = nearest(tl.minimum(scaled * (-1 / (LOG2E * RUNG)), 15.0))
    pairs = tl.sum(tl.reshape(rung << (lane[None, :] % 2 * 4), (ROWS, TILE // 2, 2)), 2)
    out = rungs + (tile.to(tl.int64) * rows + slot[:, None]) * (TILE // 2) + tl.arange(0, TILE // 2)[None, :]
    tl.store(out, pairs.to(tl.uint8), live[:, None])


def screen(head: Head, packed: Codes, hidden: Tensor, settings: Tensor, room: Tensor) -> Cells:
    """The rungs go in `room`, which has half a byte for each row and entry."""
    shapes, width = tiles_for(room.device), packed.width
    coded = code_hidden(hidden, packed, ROWS.value, 1)
    (blocks, units), tiles, rows = coded.codes.shape[:2], len(packed.codes), len(hidden)
    cells = Cells(settings.new_empty(3, rows, tiles), room.view(torch.uint8))
    _screen_canvas[(tiles * blocks,)](
        packed.facts,
        operand(packed.codes.view(-1, width), TILE.value, width, shapes.copy_engine),
        operand(coded.codes.view(-1, width), ROWS.value, width, shapes.copy_engine),
        *(coded.facts, settings, rows, head.vocab, blocks, units, *head[1:4], *cells),
        BITS=packed.bits,
        DESCRIBED=shapes.copy_engine,
        PTX=shapes.ptx,
        num_stages=shapes.stages(stage_bytes(packed, ROWS.value), 3),
    )
    return cells
