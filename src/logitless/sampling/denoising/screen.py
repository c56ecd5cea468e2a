"""The low-bit pass over a canvas. A cell is one row's share of one tile of entries.

Each cell keeps its best coded logit, its mass, and a bound on its coding error. Each entry keeps four bits:
how many rungs it lies below its cell's best.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.paired import as_row, in_gluon, paired_operand, paired_sweep
from logitless.kernels.product import LOG2E, ROWS, rough_tanh
from logitless.kernels.quantize import nearest
from logitless.kernels.softmax import LOWEST
from logitless.kernels.tiles import ceil_div, tiles_for
from logitless.sampling.draw_kernels import nan_first
from logitless.sampling.gumbel_kernels import TILE
from logitless.sampling.layout import Codes
from logitless.sampling.packed.codes import code_hidden
from logitless.sampling.packed.product import PLANE, coded_product, norms_of, radius_of, scales_of, with_lane
from logitless.sampling.settings import coldness_of

RUNG = tl.constexpr(1.5)  # in nats; an entry is within half a rung of its number, or below the last
WORDS = tl.constexpr(TILE // 8)


class Cells(NamedTuple):
    facts: Tensor  # [3, rows, tiles]: best logit with its lane, mass relative to that, and the radius
    rungs: Tensor  # int32 [tiles, rows, WORDS]


@triton.jit
def place_of(lane: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The word and the first bit of a lane's rung. One thread of the product holds a word's lanes."""
    return lane // 2 % 4 * 4 + lane // 32, lane // 8 % 4 * 8 + lane % 2 * 4


@triton.jit
def lane_at(word: tl.tensor, bit: tl.tensor) -> tl.tensor:
    return word % 4 * 32 + bit // 8 * 8 + word // 4 * 2 + bit // 4 % 2


@triton.jit
def _cell_facts(
    block: tl.tensor, tile: tl.tensor, slots: tl.tensor, lanes: tl.tensor, context: tl.tuple
) -> tuple[tl.tensor, ...]:
    facts, hidden_facts, settings, rows, vocab, bias = context[0]
    row, entry = tl.minimum(block * ROWS + slots, rows - 1), tl.minimum(tile * TILE + lanes, vocab - 1)
    padded = tl.cdiv(vocab, TILE) * TILE
    step, shift = scales_of(facts + entry, padded)
    if bias is not None:
        shift += tl.load(bias + entry).to(tl.float32)
    row_step, row_shift = scales_of(hidden_facts + row, rows)
    norms = norms_of(facts + entry, padded), norms_of(hidden_facts + row, rows)
    return step, shift, row_step, row_shift, norms, coldness_of(settings, row)


@gluon.jit
def _store_words(out: gl.tensor, words: gl.tensor, count: gl.tensor) -> None:
    slot = gl.arange(0, ROWS, gl.SliceLayout(1, words.type.layout))[:, None]
    gl.store(
        out + slot * WORDS + gl.arange(0, WORDS, gl.SliceLayout(0, words.type.layout))[None, :],
        words,
        slot < count,
    )


@triton.jit
def _keep_cells(
    sums: tl.tensor,
    facts: tl.tuple,
    block: tl.tensor,
    tile: tl.tensor,
    slots: tl.tensor,
    lanes: tl.tensor,
    context: tl.tuple,
) -> None:
    rows, vocab, rounding, scale, softcap, cells, rungs = context[1]
    PAIRED: tl.constexpr = context[2]
    step, shift, row_step, row_shift, norms, coldness = facts
    if PAIRED:
        step, shift, lane = as_row(step), as_row(shift), as_row(lanes)
    else:
        step, shift, lane = step[None, :], shift[None, :], lanes[None, :]
    tiles, stretch = tl.cdiv(vocab, TILE), scale if softcap is None else scale / softcap
    count = tl.where(tile < tiles, rows - block * ROWS, 0)
    cell, live = cells + (block * ROWS + slots) * tiles + tile, slots < count
    error, coded, size = norms[0]
    largest = tl.max(nan_first(error), 0), tl.max(nan_first(coded), 0), tl.max(nan_first(size), 0)
    tl.store(cell + 2 * rows * tiles, radius_of(largest, norms[1], rounding), live)
    logits = (sums.to(tl.float32) * step * row_step[:, None] + shift + row_shift[:, None]) * stretch
    if softcap is not None:
        logits, unit = rough_tanh(logits, context[3]), softcap
    else:
        logits, unit = tl.maximum(logits, LOWEST), 1.0
    logits = tl.where(lane < vocab - tile * TILE, logits, LOWEST)
    best, stretch = tl.max(with_lane(logits, lane), 1), coldness * (unit * LOG2E)
    # Raised past the bits that its lane took, so that nothing lies above it.
    scaled = logits * stretch[:, None] - ((best + tl.abs(best) * 2**-15) * stretch)[:, None]
    tl.store(cell, with_lane(best * unit, best.to(tl.int32, bitcast=True) & (TILE - 1)), live)
    tl.store(cell + rows * tiles, tl.sum(tl.exp2(scaled), 1), live)
    rung = nearest(tl.minimum(scaled * (-1 / (LOG2E * RUNG)), 15.0))
    words = tl.sum(tl.sum(tl.reshape(rung << place_of(lane)[1], (ROWS, 4, 4, 4, 2)), 4), 2)
    words = tl.reshape(tl.permute(words, (0, 2, 1)), (ROWS, WORDS))
    out = rungs + (tile.to(tl.int64) * rows + block * ROWS) * WORDS
    if PAIRED:
        _store_words(out, words, count)
    else:
        tl.store(out + slots[:, None] * WORDS + tl.arange(0, WORDS)[None, :], words, live[:, None])


@triton.jit
def _plain_sweep(
    hidden_codes: tl.tensor,
    blocks: tl.tensor,
    codes: tl.tensor,
    tiles: tl.tensor,
    channels: tl.tensor,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    context: tl.tuple,
) -> None:
    """`paired_sweep` for any GPU, with a program for each block and tile."""
    tile, block, i = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.arange(0, ROWS)
    rows = tl.minimum(block * ROWS + i, context[1][0] - 1)
    sums = coded_product(codes, tile, hidden_codes, rows, channels, 8, False).T
    AFTER(sums, BEFORE(block, tile, i, i, context), block, tile, i, i, context)


@kernel("rows", "vocab")
def _screen_canvas(
    facts: tl.tensor,
    codes: tl.tensor,
    hidden_codes: tl.tensor,
    hidden_facts: tl.tensor,
    settings: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    channels: tl.tensor,
    rounding: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    cells: tl.tensor,
    rungs: tl.tensor,
    PAIRED: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    (paired_sweep if PAIRED else _plain_sweep)(
        hidden_codes,
        tl.cdiv(rows, ROWS),
        codes,
        tl.cdiv(vocab, 2 * TILE) * 2,
        channels,
        PLANE,
        2,
        _cell_facts,
        _keep_cells,
        (
            (facts, hidden_facts, settings, rows, vocab, bias),
            (rows, vocab, rounding, scale, softcap, cells, rungs),
            PAIRED,
            PTX,
        ),
    )


_paired_screen = in_gluon(_screen_canvas)


def screen(head: Head, packed: Codes, hidden: Tensor, settings: Tensor, cells: Cells) -> None:
    shapes, coded, rows = tiles_for(hidden.device), code_hidden(hidden, packed, 1), len(hidden)
    blocks, tiles, paired = ceil_div(rows, ROWS.value), len(packed.codes), shapes.paired and shapes.ptx
    operands = packed.codes.view(-1, PLANE.value), coded.codes
    programs = min(blocks * ceil_div(tiles, 2), shapes.multiprocessors) if paired else blocks * tiles
    (_paired_screen if paired else _screen_canvas)[(programs,)](
        *(packed.facts, *(map(paired_operand, operands) if paired else operands), coded.facts, settings),
        *(rows, head.vocab, packed.channels, coded.rounding, *head[1:4], *cells),
        PAIRED=paired,
        PTX=shapes.ptx,
    )
