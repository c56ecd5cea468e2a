"""The int8 pass over every logit, which stores none of them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import quantize
from logitless.kernels.launch import kernel
from logitless.kernels.product import LOG2E, ROWS, block_product, operand, tanh, tile_at
from logitless.kernels.quantize import FACTS, SHIFT, Frame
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
def _rough_tanh(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return tanh(x)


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
    DESCRIBED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    BAND: tl.constexpr,
    PTX: tl.constexpr,
    ENTROPY: tl.constexpr,
) -> None:
    row_tiles, parts = tokens // ROWS, entries // COLS
    for work in tl.range(tl.program_id(0), row_tiles * parts, tl.num_programs(0), flatten=PERSISTENT):
        tile, part = tile_at(work, row_tiles, parts, BAND)
        sums = block_product(
            token_codes,
            tile * ROWS,
            tokens,
            entry_codes,
            part * COLS,
            entries,
            dim,
            COLS,
            STEP,
            DESCRIBED,
            tl.int32,
        )
        t = first_token + tile * ROWS + tl.arange(0, ROWS)
        v = first_entry + part * COLS + tl.arange(0, COLS)
        x = sums.to(tl.float32) * tl.load(entry_facts + all_entries * _CODE_STEP + v)[None, :]
        x *= tl.load(token_facts + all_tokens * _CODE_STEP + t)[:, None]
        x += tl.load(entry_facts + all_entries * SHIFT + v)[None, :]
        shift, reference = tl.load(token_facts + all_tokens * SHIFT + t) * scale, tl.load(references + t)
        if softcap is None:
            x = x * (scale * LOG2E) + ((shift - reference) * LOG2E)[:, None]
        else:
            x = _rough_tanh(x * (scale / softcap) + (shift / softcap)[:, None], PTX)
            x = x * (softcap * LOG2E) - (reference * LOG2E)[:, None]
        p = tl.exp2(x)
        squares = p * p
        if by_token is not None:
            blocks = ((first_entry + part * COLS) // ROWS + tl.arange(0, COLS // ROWS)).to(tl.int64)
            per_block = tl.sum(tl.reshape(squares, (ROWS, COLS // ROWS, ROWS)), 2)
            tl.store(by_token + blocks[None, :] * all_tokens + t[:, None], _exponent_byte(per_block))
        line, norms = first_token // ROWS + tile, tl.sum(squares, 0)
        tl.store(by_entry + line.to(tl.int64) * all_entries + v, _exponent_byte(norms))
        faint = (norms < tl.load(bars + line))[None, :]
        tail = tails + part * tokens * (1 + ENTROPY) + (t - first_token)
        if ENTROPY:  # exponentiating again, since the registers cannot hold both x and p
            x = tl.where(faint, tl.maximum(x, -200.0), -200.0)
            p = tl.exp2(x)
            tl.store(tail + tokens, tl.sum(p * x, 1))
        else:
            p = tl.where(faint, p, 0.0)
        tl.store(tail, tl.sum(p, 1))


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

    sums: list[Tensor] = []
    for rows in chunks:
        for columns in slices:
            quantize.quantize(head.weight, found.entries, columns, entry_frame, entry_codes, entry_facts)
            if not columns.start:
                quantize.quantize(
                    job.tokens.hidden, found.tokens, rows, token_frame, token_codes, token_facts
                )
            tails = reference.new_empty(len(columns) // tile.cols, planes, len(rows))
            _screen[(tiles.programs(tile, len(rows) // ROWS.value * (len(columns) // tile.cols)),)](
                operand(token_codes, ROWS.value, tile.step, tiles.copy_engine),
                *(token_facts, rows.start, len(rows), tokens),
                operand(entry_codes, tile.cols, tile.step, tiles.copy_engine),
                *(entry_facts, columns.start, len(columns), entries),
                *(reference, bars, tails, by_entry, by_token, dim, head.scale, head.softcap),
                DESCRIBED=tiles.copy_engine,
                BAND=tile.band,
                PERSISTENT=tile.resident > 0,
                PTX=tiles.ptx,
                ENTROPY=planes - 1,
                **tile.options(),
            )
            tails = tails[max(0, found.hot - columns.start) // tile.cols :].sum(0)
            sums.append(sums.pop().add_(tails) if columns.start else tails)
    return Screened(
        by_entry, by_token, sums[0] if len(sums) == 1 else torch.cat(sums, 1), token_facts, entry_facts
    )
