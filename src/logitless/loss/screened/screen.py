"""The int8 pass over every logit, which stores none of them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import quantize
from logitless.kernels.launch import kernel
from logitless.kernels.paired import as_row, in_gluon, paired_operand, paired_sweep, rough_column_sums
from logitless.kernels.product import LOG2E, ROWS, rough_tanh, tile_at, tile_product
from logitless.kernels.quantize import FACTS, SHIFT, Frame
from logitless.kernels.softmax import NOTHING
from logitless.kernels.tiles import ceil_div, round_down, round_up, tiles_for
from logitless.loss.job import Job
from logitless.loss.screened.probe import ENTRY_PADDING, Probe

# Under a cap, the share of the mean row that is treated as common to all entries: every slope of the
# cap is within a half of it.
CAPPED_CENTRE = 0.5
_CODE_STEP = quantize.STEP


class Screened(NamedTuple):
    """With p = exp(logit - reference), and in the padded order of the tokens and entries.

    The tables hold squared 2-norms of p, each as its float32 exponent byte.
    """

    by_entry: Tensor  # [token tiles, entries]: over a tile's 128 tokens
    by_token: Tensor | None  # [entry blocks, tokens]: over a block's 128 entries
    # Over the cold entries below their tile's bar, the sum of p and, for entropy, of p * log2(p).
    tail: Tensor
    token_facts: Tensor
    entry_facts: Tensor


@triton.jit
def _exponent_byte(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)


@triton.jit
def _facts(
    tile: tl.tensor, part: tl.tensor, rows: tl.tensor, cols: tl.tensor, context: tl.tuple
) -> tuple[tl.tensor, ...]:
    first_token, all_tokens, first_entry, all_entries = context[0]
    token_facts, entry_facts, references, bars = context[1]
    t, v = first_token + tile * ROWS + rows, first_entry + part * ROWS + cols
    return (
        tl.load(entry_facts + all_entries * _CODE_STEP + v),
        tl.load(entry_facts + all_entries * SHIFT + v),
        tl.load(token_facts + all_tokens * _CODE_STEP + t),
        tl.load(token_facts + all_tokens * SHIFT + t),
        tl.load(references + t),
        tl.load(bars + first_token // ROWS + tile),
    )


@triton.jit
def _across(by_column: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    return as_row(by_column) if PAIRED else by_column[None, :]


@triton.jit
def _tally(
    sums: tl.tensor,
    facts: tl.tuple,
    tile: tl.tensor,
    part: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    context: tl.tuple,
) -> None:
    first_token, all_tokens, first_entry, all_entries = context[0]
    by_entry, by_token, tails, tokens, scale, softcap = context[2]
    PAIRED: tl.constexpr = context[3]
    PTX: tl.constexpr = context[4]
    ENTROPY: tl.constexpr = context[5]
    entry_step, entry_shift, token_step, shift, reference, bar = facts
    x = sums.to(tl.float32) * _across(entry_step, PAIRED) * token_step[:, None] + _across(entry_shift, PAIRED)
    if softcap is None:
        x = x * (scale * LOG2E) + ((shift * scale - reference) * LOG2E)[:, None]
    else:
        x = rough_tanh(x * (scale / softcap) + (shift * scale / softcap)[:, None], PTX)
        x = x * (softcap * LOG2E) - (reference * LOG2E)[:, None]
    p = tl.exp2(x)
    squares = p * p
    norms = rough_column_sums(squares) if PAIRED else tl.sum(squares, 0)
    line = by_entry + (first_token // ROWS + tile).to(tl.int64) * all_entries
    tl.store(line + first_entry + part * ROWS + cols, _exponent_byte(norms))
    if by_token is not None:
        line = by_token + (first_entry // ROWS + part).to(tl.int64) * all_tokens
        tl.store(line + first_token + tile * ROWS + rows, _exponent_byte(tl.sum(squares, 1)))
    tail = tails + part * tokens * (1 + ENTROPY) + tile * ROWS + rows
    if ENTROPY:  # exponentiating again, since the registers cannot hold both x and p
        x = tl.maximum(x + _across(tl.where(norms < bar, 0.0, NOTHING), PAIRED), -200.0)
        p = tl.exp2(x)
        tl.store(tail + tokens, tl.sum(p * x, 1))
    else:  # an overflow leaves NaN, which fails the audit
        p *= _across(tl.where(norms < bar, 1.0, 0.0), PAIRED)
    tl.store(tail, tl.sum(p, 1))


@triton.jit
def _plain_sweep(
    a: tl.tensor,
    row_tiles: tl.tensor,
    b: tl.tensor,
    col_tiles: tl.tensor,
    dim: tl.tensor,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    context: tl.tuple,
) -> None:
    """`paired_sweep` for any GPU, with a program for each tile."""
    tile, part = tile_at(tl.program_id(0), row_tiles, col_tiles, BAND)
    i = tl.arange(0, ROWS)
    sums = tile_product(a, tile * ROWS + i, b, part * ROWS + i, dim, ROWS, STEP, False, tl.int32)
    AFTER(sums, BEFORE(tile, part, i, i, context), tile, part, i, i, context)


@kernel()
def _screen(
    token_codes: tl.tensor,
    token_facts: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    all_tokens: tl.tensor,
    entry_codes: tl.tensor,
    entry_facts: tl.tensor,
    first_entry: tl.tensor,
    entries: tl.tensor,
    all_entries: tl.tensor,
    references: tl.tensor,
    bars: tl.tensor,
    tails: tl.tensor,
    by_entry: tl.tensor,
    by_token: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
    PAIRED: tl.constexpr,
    PTX: tl.constexpr,
    ENTROPY: tl.constexpr,
) -> None:
    (paired_sweep if PAIRED else _plain_sweep)(
        token_codes,
        tokens // ROWS,
        entry_codes,
        entries // ROWS,
        dim,
        STEP,
        BAND,
        _facts,
        _tally,
        (  # not named first, which would turn its constants into tensors
            (first_token, all_tokens, first_entry, all_entries),
            (token_facts, entry_facts, references, bars),
            (by_entry, by_token, tails, tokens, scale, softcap),
            PAIRED,
            PTX,
            ENTROPY,
        ),
    )


_paired_screen = in_gluon(_screen)


@kernel("first_part", "parts", "adding")
def _sum_tails(
    tails: tl.tensor,
    first_part: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    sums: tl.tensor,
    all_tokens: tl.tensor,
    adding: tl.tensor,
    HEIGHT: tl.constexpr,
) -> None:
    t, plane, part = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1), tl.arange(0, HEIGHT)[:, None]
    total = tl.zeros((HEIGHT, 32), tl.float32)
    for start in range(first_part, parts, HEIGHT):
        line = ((start + part) * tl.num_programs(1) + plane).to(tl.int64)
        total += tl.load(tails + line * tokens + t[None, :], start + part < parts, 0.0)
    target = sums + plane * all_tokens + t
    tl.store(target, tl.sum(total, 0) + tl.load(target, adding != 0, 0.0))


def table_bytes(job: Job) -> int:
    """Counting both tables always keeps the slices, and so the results, the same without gradients."""
    return ceil_div(job.count, ROWS.value) * round_up(job.head.vocab, ENTRY_PADDING) * 2


def _even_spans(count: int, most: int, unit: int) -> list[range]:
    size = round_up(ceil_div(count, ceil_div(count, round_down(most, unit))), unit)
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def screen(job: Job, found: Probe, reference: Tensor, bars: Tensor, room: int) -> Screened:
    """Screen every token against every entry, quantizing as much of each at a time as `room` allows."""
    head, device, tiles = job.head, job.device, tiles_for(job.device)
    tile, dim = tiles.screen, round_up(job.head.dim, 16)
    tokens, entries = reference.shape[0], found.entries.shape[0]
    chunks = _even_spans(tokens, room * 2 // 3 // dim, ROWS.value)
    chunk, planes = len(chunks[0]), 1 + job.asked.entropy
    slices = _even_spans(
        entries, (room - chunk * dim) // (dim + 4 * planes * chunk // tile.cols), ENTRY_PADDING
    )

    hidden_mean, weight_mean, gain, inverse_gain = found.frames.unbind()
    token_frame = Frame(hidden_mean, inverse_gain, weight_mean, 1.0, 0.0)
    entry_frame = Frame(
        weight_mean, gain, hidden_mean, 0.0, 1.0 if head.softcap is None else CAPPED_CENTRE, head.bias
    )
    token_codes = torch.empty(chunk, dim, dtype=torch.int8, device=device)
    entry_codes = token_codes.new_empty(len(slices[0]), dim)
    token_facts, entry_facts = reference.new_empty(FACTS, tokens), reference.new_empty(FACTS, entries)
    by_entry = torch.empty(tokens // ROWS.value, entries, dtype=torch.uint8, device=device)
    by_token = by_entry.new_empty(entries // ROWS.value, tokens) if job.needs.head else None

    paired = tiles.paired and tiles.ptx
    left, right = (paired_operand(codes) if paired else codes for codes in (token_codes, entry_codes))

    tails, sums = (
        reference.new_empty(len(slices[0]) // tile.cols, planes, chunk),
        reference.new_empty(planes, tokens),
    )
    for rows in chunks:
        for columns in slices:
            quantize.quantize(head.weight, found.entries, columns, entry_frame, entry_codes, entry_facts)
            if not columns.start:
                quantize.quantize(
                    job.tokens.hidden, found.tokens, rows, token_frame, token_codes, token_facts
                )
            work = len(rows) // ROWS.value * (len(columns) // tile.cols)
            grid = (min(work // 2, tiles.multiprocessors) if paired else work,)
            (_paired_screen if paired else _screen)[grid](
                left,
                *(token_facts, rows.start, len(rows), tokens),
                right,
                *(entry_facts, columns.start, len(columns), entries),
                *(reference, bars, tails, by_entry, by_token, dim, head.scale, head.softcap),
                BAND=tile.band,
                PAIRED=paired,
                PTX=tiles.ptx,
                ENTROPY=planes - 1,
                **tile.options(),
            )
            _sum_tails[len(rows) // 32, planes](
                *(
                    tails,
                    max(0, found.hot - columns.start) // tile.cols,
                    len(columns) // tile.cols,
                    len(rows),
                ),
                *(sums[:, rows.start :], tokens, int(columns.start > 0)),
                HEIGHT=256,
                num_warps=8,
            )
    return Screened(by_entry, by_token, sums, token_facts, entry_facts)
