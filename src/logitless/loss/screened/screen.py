"""The int8 pass over every logit, which stores none of them."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.product import LOG2E, ROWS, block_product, operand, tanh, tile_at
from logitless.kernels.quantize import Frame, RowFacts, quantize
from logitless.kernels.tiles import ceil_div, round_down, round_up, tiles_for
from logitless.loss.job import Job
from logitless.loss.screened.probe import Probe, moments, spaced

WIDEST_TILE = 256
_STRATA = 8


class Norms(NamedTuple):
    """Squared 2-norms of `exp(logit - reference)`, each stored as its float32 exponent byte."""

    by_entry: Tensor  # [token tiles, entries]: over a tile's 128 tokens
    by_token: Tensor | None  # [entry blocks, tokens]: over a block's 128 entries


class Screened(NamedTuple):
    """Vectors follow the padded order of the tokens or entries."""

    norms: Norms
    reference: Tensor  # an estimate of each token's log-sum-exp, from below
    tail: Tensor  # the sum of `min(exp(logit - reference), clip)` over the entries that are not hot
    token_facts: RowFacts
    entry_facts: RowFacts
    hidden_mean: Tensor
    weight_mean: Tensor


@triton.jit
def _exponent_byte(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)


@triton.jit
def _rough_tanh(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return tanh(x)


@triton.jit(do_not_specialize=["entry_stride", "token_stride"])
def _screen(
    token_codes: tl.tensor,
    token_scales: tl.tensor,
    token_shifts: tl.tensor,
    references: tl.tensor,
    entry_codes: tl.tensor,
    entry_scales: tl.tensor,
    entry_shifts: tl.tensor,
    clip: tl.tensor,
    tails: tl.tensor,
    by_entry: tl.tensor,
    entry_stride: tl.tensor,
    by_token: tl.tensor,
    token_stride: tl.tensor,
    tokens: tl.tensor,
    entries: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    DESCRIBED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    row_tiles, parts, most = tokens // ROWS, entries // COLS, tl.load(clip)
    for work in tl.range(tl.program_id(0), row_tiles * parts, tl.num_programs(0), flatten=PERSISTENT):
        tile, part = tile_at(work, row_tiles, parts)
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
        t, v = tile * ROWS + tl.arange(0, ROWS), part * COLS + tl.arange(0, COLS)
        x = sums.to(tl.float32) * tl.load(entry_scales + v)[None, :]
        x = x * tl.load(token_scales + t)[:, None] + tl.load(entry_shifts + v)[None, :]
        shift, reference = tl.load(token_shifts + t) * scale, tl.load(references + t)
        if softcap is None:
            x = x * (scale * LOG2E) + ((shift - reference) * LOG2E)[:, None]
        else:
            x = _rough_tanh(x * (scale / softcap) + (shift / softcap)[:, None], PTX)
            x = x * (softcap * LOG2E) - (reference * LOG2E)[:, None]
        p = tl.exp2(x)
        tl.store(tails + part * tokens + t, tl.sum(tl.minimum(p, most), 1))
        squares = p * p
        if by_token is not None:
            blocks = (part * (COLS // ROWS) + tl.arange(0, COLS // ROWS)).to(tl.int64) * token_stride
            per_block = tl.sum(tl.reshape(squares, (ROWS, COLS // ROWS, ROWS)), 2)
            tl.store(by_token + blocks[None, :] + t[:, None], _exponent_byte(per_block))
        tl.store(by_entry + tile.to(tl.int64) * entry_stride + v, _exponent_byte(tl.sum(squares, 0)))


class _Coded(NamedTuple):
    codes: Tensor
    scale: Tensor
    shift: Tensor


def _launch(
    head: Head, tokens: _Coded, reference: Tensor, entries: _Coded, clip: Tensor, norms: Norms
) -> Tensor:
    """Fill `norms`, and return the clipped sums as `[column tiles, tokens]`."""
    tiles = tiles_for(reference.device)
    tile, described = tiles.screen, tiles.copy_engine
    (count, dim), width = tokens.codes.shape, entries.codes.shape[0]
    tails = reference.new_empty(width // tile.cols, count)
    _screen[(tiles.programs(tile, count // ROWS.value * len(tails)),)](
        *(operand(tokens.codes, ROWS.value, tile.step, described), tokens.scale, tokens.shift, reference),
        *(operand(entries.codes, tile.cols, tile.step, described), entries.scale, entries.shift),
        *(clip, tails, norms.by_entry, norms.by_entry.stride(0)),
        *(norms.by_token, 0 if norms.by_token is None else norms.by_token.stride(0)),
        *(count, width, dim, head.scale, head.softcap),
        DESCRIBED=described,
        PERSISTENT=tile.persistent,
        PTX=tiles.ptx,
        **tile.options(),
    )
    return tails


def table_bytes(job: Job) -> int:
    pairs = ceil_div(job.count, ROWS.value) * round_up(job.head.vocab, WIDEST_TILE)
    return pairs * (1 + job.needs.head)


def screen(
    job: Job,
    found: Probe,
    tokens: Tensor,
    entries: Tensor,
    hot: int,
    hot_lse: Tensor,
    clip: Tensor,
    room: int,
) -> Screened:
    """Screen `tokens` against `entries`, of which the first `hot` have the log-sum-exp `hot_lse`."""
    head, device, tile = job.head, job.device, ROWS.value
    weight_std, weight_mean = moments(spaced(head.weight))
    # Equal spreads in each channel share the rounding error evenly between the operands.
    gain = (_floored(found.hidden_std) / _floored(weight_std)).sqrt_()
    token_frame = Frame(found.hidden_mean, gain.reciprocal(), weight_mean)
    entry_frame = Frame(weight_mean, gain, found.hidden_mean)
    both_means = (weight_mean * found.hidden_mean).sum()

    dim = round_up(head.dim, 16)
    chunk = round_up(ceil_div(len(tokens), ceil_div(len(tokens) * dim, room * 2 // 3)), tile)
    entry_bytes = dim + 4 * chunk // tiles_for(device).screen.cols
    width = round_down((room - chunk * dim) // entry_bytes, WIDEST_TILE)
    width = round_up(ceil_div(len(entries), ceil_div(len(entries), width)), WIDEST_TILE)
    token_codes = torch.empty(chunk, dim, dtype=torch.int8, device=device)
    entry_codes = torch.empty(max(width, _STRATA * WIDEST_TILE), dim, dtype=torch.int8, device=device)
    token_facts, entry_facts = RowFacts.empty(len(tokens), device), RowFacts.empty(len(entries), device)
    by_entry = torch.empty(len(tokens) // tile, len(entries), dtype=torch.uint8, device=device)
    by_token = by_entry.new_empty(len(entries) // tile, len(tokens)) if job.needs.head else None
    reference, tail = hot_lse.clone(), torch.zeros_like(hot_lse)

    def coded_entries(rows: Tensor, facts: RowFacts) -> _Coded:
        codes = entry_codes[: len(rows)]
        quantize(head.weight, rows, entry_frame, codes, facts)
        return _Coded(codes, facts.scale, facts.shift if head.bias is None else facts.shift + head.bias[rows])

    def norms(span: slice, columns: slice) -> Norms:
        blocks = None if by_token is None else by_token[columns.start // tile :, span]
        return Norms(by_entry[span.start // tile :, columns], blocks)

    for start in range(0, len(tokens), chunk):
        span = slice(start, start + chunk)
        facts, codes = token_facts.take(span), token_codes[: len(tokens[span])]
        quantize(job.tokens.hidden, tokens[span], token_frame, codes, facts)
        coded = _Coded(codes, facts.scale, facts.shift + both_means)

        # A reference that misses a token's tail inflates its whole tile's norms. Estimate the tail
        # from a sample first; the tables that this fills are overwritten below.
        if len(entries) >= 8 * _STRATA * WIDEST_TILE:
            sample, stands_for = _tail_sample(hot, len(entries), device)
            sampled = coded_entries(entries[sample], RowFacts.empty(len(sample), device))
            tails = _launch(head, coded, reference[span], sampled, clip * 2, norms(span, slice(0, None)))
            reference[span] += (tails * stands_for).sum(0).log1p_()

        for first in range(0, len(entries), width):
            columns = slice(first, first + width)
            sliced = coded_entries(entries[columns], entry_facts.take(columns))
            tails = _launch(head, coded, reference[span], sliced, clip, norms(span, columns))
            tail[span] += tails[max(0, hot - first) // tiles_for(device).screen.cols :].sum(0)
            del tails
    norms_ = Norms(by_entry, by_token)
    return Screened(norms_, reference, tail, token_facts, entry_facts, found.hidden_mean, weight_mean)


def _floored(std: Tensor) -> Tensor:
    """A channel that is constant in the sample may not be so everywhere."""
    return std + (std.mean() * 0.02 + 1e-20)


@lru_cache(maxsize=16)
def _tail_sample(hot: int, entries: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Positions that thin out geometrically past the hot ones, and how many each column tile's stand for."""
    count, cols = _STRATA * WIDEST_TILE, tiles_for(device).screen.cols
    edges = hot * (entries / hot) ** (torch.arange(count + 1, dtype=torch.float64, device="cpu") / count)
    # Counting three quarters keeps the reference below the truth for nearly every token.
    stands_for = 0.75 * edges[::cols].diff()[:, None] / cols
    return edges[:-1].long().to(device), stands_for.float().to(device)
