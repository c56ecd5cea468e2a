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
from logitless.kernels.product import LOG2E, operand, tanh, tile_product
from logitless.kernels.quantize import nearest
from logitless.kernels.softmax import LOWEST
from logitless.kernels.tiles import ceil_div, tiles_for
from logitless.sampling.draw_kernels import nan_first
from logitless.sampling.gumbel_kernels import TILE
from logitless.sampling.layout import Codes
from logitless.sampling.packed.codes import code_hidden
from logitless.sampling.packed.product import coded_value, norms_of, radius_of, six_bit_product, with_lane
from logitless.sampling.settings import coldness_of

RUNG = tl.constexpr(1.5)  # in nats; an entry is within half a rung of its number, or below the last
_STEP = tl.constexpr(128)
_SHAPE = 128, 4, 3, 0, False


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


@kernel("rows", "vocab", "blocks")
def _screen_canvas(
    facts: tl.tensor,
    codes: tl.tensor,
    hidden_codes: tl.tensor,
    hidden_facts: tl.tensor,
    settings: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    blocks: tl.tensor,
    channels: tl.tensor,
    rounding: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    cells: tl.tensor,
    rungs: tl.tensor,
    BITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    DESCRIBED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    tiles = tl.cdiv(vocab, TILE)
    for work in tl.range(tl.program_id(0), tiles * blocks, tl.num_programs(0), flatten=PERSISTENT):
        tile, block = work // blocks, work % blocks
        slot, lane = block * HEIGHT + tl.arange(0, HEIGHT), tl.arange(0, TILE)
        row, entry, padded = tl.minimum(slot, rows - 1), tile * TILE + lane, tiles * TILE
        cell, live = cells + slot * tiles + tile, slot < rows
        if BITS == 6:
            total = six_bit_product(codes, tl.minimum(entry, vocab - 1), hidden_codes, row, channels, PTX).T
        else:
            total = tl.zeros((HEIGHT, TILE), tl.int32)
            if DESCRIBED:
                rows_at, entries_at = block * HEIGHT, tile * TILE
            else:
                rows_at, entries_at = row, tl.minimum(entry, vocab - 1)
            total = tile_product(
                hidden_codes, rows_at, codes, entries_at, channels, TILE, _STEP, DESCRIBED, tl.int32, total
            )
        logits = coded_value(total.to(tl.float32), hidden_facts + row, rows, facts + entry, padded)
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
        pairs = tl.sum(tl.reshape(rung << (lane[None, :] % 2 * 4), (HEIGHT, TILE // 2, 2)), 2)
        out = (
            rungs
            + (tile.to(tl.int64) * rows + slot[:, None]) * (TILE // 2)
            + tl.arange(0, TILE // 2)[None, :]
        )
        tl.store(out, pairs.to(tl.uint8), live[:, None])
        error, coded, size = norms_of(facts + entry, padded)
        largest = tl.max(nan_first(error)), tl.max(nan_first(coded)), tl.max(nan_first(size))
        tl.store(
            cell + 2 * rows * tiles, radius_of(largest, norms_of(hidden_facts + row, rows), rounding), live
        )


def screen(head: Head, packed: Codes, hidden: Tensor, settings: Tensor, room: Tensor) -> Cells:
    """The rungs go in `room`, which has half a byte for each row and entry."""
    shapes, coded, rows = tiles_for(room.device), code_hidden(hidden, packed, 1), len(hidden)
    height, warps, stages, resident, flat = _SHAPE
    blocks, tiles = ceil_div(rows, height), ceil_div(head.vocab, TILE.value)
    described = shapes.copy_engine and packed.bits == 8
    cells = Cells(settings.new_empty(3, rows, tiles), room.view(torch.uint8))
    _screen_canvas[(min(tiles * blocks, resident * shapes.multiprocessors or 2**30),)](
        packed.facts,
        operand(packed.codes, TILE.value, _STEP.value, described),
        operand(coded.codes, height, _STEP.value, described),
        *(
            coded.facts,
            settings,
            rows,
            head.vocab,
            blocks,
            packed.channels,
            coded.rounding,
            *head[1:4],
            *cells,
        ),
        BITS=packed.bits,
        HEIGHT=height,
        DESCRIBED=described,
        PERSISTENT=described and flat,
        num_warps=warps,
        PTX=shapes.ptx,
        num_stages=stages if packed.bits == 8 else 1,
    )
    return cells
