"""The dense engine's blocks in Triton.

The first product's epilogue stores `exp(logits)` in 16 bits. bfloat16 has the range to leave those
unnormalised, with each token's factor moved onto the small operand of the other two products, so the
block is never passed over again. Rows outside that range, and all of float16's, are rescaled in place.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import Kernel, kernel
from logitless.kernels.product import ROWS, block_product, operand, through_cap, tile_at, to_logits
from logitless.kernels.softmax import NOTHING, best_of, part_entropy, shifted_exp
from logitless.kernels.tiles import ceil_div, tiles_for
from logitless.loss.blocks import Finish, LogitGradient
from logitless.loss.job import Asked, Tokens, Upstream
from logitless.loss.token_kernels import (
    LABEL_LOGIT,
    STAT_COLUMNS,
    Partials,
    low_rank,
    only_real,
    others,
    softmax_gradient,
    summarize,
    token_upstream,
    uniform_upstream,
    unpacked,
)

NAME = "dense"
_UNSHIFTED_RANGE = tl.constexpr(50.0)
_SIZES = ["tokens", "vocab"]


@triton.jit
def _exp_shift(tile_lse: tl.tensor, exps: tl.tensor) -> tl.tensor:
    """What is subtracted from a token's logits in one tile before they are exponentiated."""
    unshifted = tile_lse == NOTHING
    if exps.dtype.element_ty == tl.bfloat16:
        unshifted |= tl.abs(tile_lse) < _UNSHIFTED_RANGE
    return tl.where(unshifted, 0.0, tile_lse)


@triton.jit
def _products(
    hidden: tl.tensor,
    weight: tl.tensor,
    dim: tl.tensor,
    features: tl.tensor,
    up: tl.tensor,
    rank: tl.tensor,
    t: tl.tensor,
    tokens: tl.tensor,
    v: tl.tensor,
    vocab: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    DESCRIBED: tl.constexpr,
) -> tl.tensor:
    products = block_product(hidden, t, tokens, weight, v, vocab, dim, COLS, STEP, DESCRIBED)
    if up is not None:
        products = block_product(features, t, tokens, up, v, vocab, rank, COLS, 16, False, add_to=products)
    return products


@kernel(*_SIZES)
def _exponentiate(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    features: tl.tensor,
    up: tl.tensor,
    rank: tl.tensor,
    labels: tl.tensor,
    entry_weights: tl.tensor,
    partial_lse: tl.tensor,
    partial_entropy: tl.tensor,
    partial_top: tl.tensor,
    partial_argmax: tl.tensor,
    partial_sums: tl.tensor,
    exps: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    DESCRIBED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    row_tiles, parts = tl.cdiv(tokens, ROWS), tl.cdiv(vocab, COLS)
    for work in tl.range(tl.program_id(0), row_tiles * parts, tl.num_programs(0), flatten=PERSISTENT):
        tile, part = tile_at(work, row_tiles, parts, BAND)
        products = _products(
            hidden,
            weight,
            dim,
            features,
            up,
            rank,
            tile * ROWS,
            tokens,
            part * COLS,
            vocab,
            COLS,
            STEP,
            DESCRIBED,
        )
        t, v = tile * ROWS + tl.arange(0, ROWS), part * COLS + tl.arange(0, COLS)
        slot = t.to(tl.int64) * parts + part
        logits = to_logits(products, tl.minimum(v, vocab - 1), bias, scale, softcap)
        if entry_weights is not None:
            weighted = logits * tl.load(entry_weights + v, v < vocab, 0.0)[None, :]
            tl.store(partial_sums + slot, tl.sum(weighted, 1), t < tokens)
        real = only_real(logits, v < vocab)
        if partial_top is not None:
            highest, best = best_of(real, v[None, :])
            tl.store(partial_top + slot, highest, t < tokens)
            tl.store(partial_argmax + slot, best, t < tokens)
        rest = others(real, tl.load(labels + t, t < tokens, 0), v)
        values, top = shifted_exp(rest)
        total = tl.sum(values, 1)
        if partial_entropy is not None:
            tl.store(partial_entropy + slot, part_entropy(rest, values, top, total), t < tokens)
        tile_lse = top + tl.log(total)
        tl.store(partial_lse + slot, tile_lse, t < tokens)
        if exps is not None:
            values = through_cap(values * tl.exp(top - _exp_shift(tile_lse, exps))[:, None], logits, softcap)
            block = exps + (tile * ROWS).to(tl.int64) * parts * COLS + part * COLS
            offsets = tl.arange(0, ROWS)[:, None] * (parts * COLS) + tl.arange(0, COLS)[None, :]
            tl.store(block + offsets, values.to(exps.dtype.element_ty), (t < tokens)[:, None])


@kernel("vocab", "nll_stride")
def _finish(
    exps: tl.tensor,
    partial_lse: tl.tensor,
    hidden: tl.tensor,
    labels: tl.tensor,
    entry_weights: tl.tensor,
    stats: tl.tensor,
    of_nll: tl.tensor,
    nll_stride: tl.tensor,
    of_lse: tl.tensor,
    of_logit_sum: tl.tensor,
    factors: tl.tensor,
    scaled_hidden: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    COLS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    t, parts = tl.program_id(0).to(tl.int64), tl.cdiv(vocab, COLS)
    row, row_lse, label = exps + t * parts * COLS, partial_lse + t * parts, tl.load(labels + t)
    lse, rate, _, at_label = token_upstream(t, stats, of_nll, nll_stride, of_lse, None)
    at_label = through_cap(at_label, tl.load(stats + t * STAT_COLUMNS + LABEL_LOGIT), softcap)
    k = tl.arange(0, WIDTH)

    idle = (rate == 0) & (at_label == 0)
    in_range = (tl.abs(lse) < _UNSHIFTED_RANGE) & (tl.abs(at_label) < 1024 * tl.abs(rate))
    for start in range(0, parts, WIDTH):
        shifts = _exp_shift(tl.load(row_lse + start + k, k < parts - start, NOTHING), exps)
        in_range &= tl.max(tl.abs(shifts)) == 0
    if exps.dtype.element_ty == tl.bfloat16 and of_logit_sum is None:
        untouched = idle | in_range
    else:
        untouched = t < 0

    if untouched:
        factor = tl.where(idle, 0.0, rate * scale * tl.exp(-lse))
        tl.store(row + label, (at_label / rate * tl.exp(lse)).to(exps.dtype.element_ty), ~idle)
    else:
        factor = 1.0
        for start in range(0, parts, 4 * WIDTH // COLS):
            part = start + tl.arange(0, 4 * WIDTH // COLS)
            v, inside = part[:, None] * COLS + tl.arange(0, COLS)[None, :], (part < parts)[:, None]
            tile_lse = tl.load(row_lse + part, part < parts, NOTHING)
            gain = tl.where(tile_lse == NOTHING, 0.0, rate * tl.exp(_exp_shift(tile_lse, exps) - lse))
            values = tl.where(
                v == label, at_label, tl.load(row + v, inside, 0.0).to(tl.float32) * gain[:, None]
            )
            if of_logit_sum is not None:
                values += uniform_upstream(t, stats, of_logit_sum) * tl.load(
                    entry_weights + v, v < vocab, 0.0
                )
            tl.store(row + v, (values * scale).to(exps.dtype.element_ty), inside)

    tl.store(factors + t, factor)
    for start in range(0, dim, WIDTH):
        h = tl.load(hidden + t * dim + start + k, k < dim - start).to(tl.float32)
        tl.store(
            scaled_hidden + t * dim + start + k, (h * factor).to(hidden.dtype.element_ty), k < dim - start
        )


@kernel(*_SIZES, "first", "nll_stride")
def _differentiate(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    features: tl.tensor,
    up: tl.tensor,
    rank: tl.tensor,
    labels: tl.tensor,
    entry_weights: tl.tensor,
    first: tl.tensor,
    stats: tl.tensor,
    of_nll: tl.tensor,
    nll_stride: tl.tensor,
    of_lse: tl.tensor,
    of_entropy: tl.tensor,
    of_logit_sum: tl.tensor,
    out: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    DESCRIBED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    row_tiles, parts = tl.cdiv(tokens, ROWS), tl.cdiv(vocab, COLS)
    for work in tl.range(tl.program_id(0), row_tiles * parts, tl.num_programs(0), flatten=PERSISTENT):
        tile, part = tile_at(work, row_tiles, parts, BAND)
        products = _products(
            hidden,
            weight,
            dim,
            features,
            up,
            rank,
            tile * ROWS,
            tokens,
            part * COLS,
            vocab,
            COLS,
            STEP,
            DESCRIBED,
        )
        rows = tile * ROWS + tl.arange(0, ROWS)
        t, v = tl.minimum(rows, tokens - 1), tl.minimum(part * COLS + tl.arange(0, COLS), vocab - 1)
        logits = to_logits(products, v, bias, scale, softcap)
        gradient = softmax_gradient(
            logits, t, first + v, labels, stats, of_nll, nll_stride, of_lse, of_entropy
        )
        if of_logit_sum is not None:
            gradient += (
                uniform_upstream(t, stats, of_logit_sum)[:, None]
                * tl.load(entry_weights + first + v)[None, :]
            )
        gradient = through_cap(gradient, logits, softcap) * scale
        block = out + (tile * ROWS).to(tl.int64) * parts * COLS + part * COLS
        offsets = tl.arange(0, ROWS)[:, None] * (parts * COLS) + tl.arange(0, COLS)[None, :]
        tl.store(block + offsets, gradient.to(out.dtype.element_ty), (rows < tokens)[:, None])


@kernel()
def _rescale(
    source: tl.tensor, ratio: tl.tensor, target: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(source + i, i < count).to(tl.float32) * tl.load(ratio)
    tl.store(target + i, scaled.to(target.dtype.element_ty), i < count)


def rescale(source: Tensor, ratio: Tensor, target: Tensor) -> None:
    block = tiles_for(source.device).row_elements // 2
    _rescale[(ceil_div(source.numel(), block),)](source, ratio, target, source.numel(), BLOCK=block)


def logit_bytes(head: Head) -> int:
    return 2


def statistics_bytes(head: Head) -> int:
    return 4 * len(Partials._fields) * _parts(head)


def chunk_tokens(head: Head) -> int:
    return max(4096, 2**27 // head.vocab)


def statistics(head: Head, tokens: Tokens, asked: Asked) -> Tensor:
    return _statistics(head, tokens, asked, None)[0]


def statistics_for_backward(head: Head, tokens: Tokens, asked: Asked) -> tuple[Tensor, Finish]:
    exps = _empty_block(head, tokens)
    stats, partial_lse = _statistics(head, tokens, asked, exps)
    return stats, partial(_finished, exps, partial_lse)


def logit_gradient(
    first: int,
    head: Head,
    tokens: Tokens,
    asked: Asked,
    stats: Tensor,
    upstream: Upstream,
    block: Tensor | None = None,
) -> LogitGradient:
    block = _empty_block(head, tokens) if block is None else block
    arguments = (asked.entry_weights, first, stats, *unpacked(upstream), upstream.logit_sum, block)
    _over_tiles(_differentiate, head, tokens, *arguments)
    return LogitGradient(block[:, : head.vocab])


def _parts(head: Head) -> int:
    return ceil_div(head.vocab, tiles_for(head.weight.device).dense.cols)


def _empty_block(head: Head, tokens: Tokens) -> Tensor:
    width = _parts(head) * tiles_for(head.weight.device).dense.cols
    return tokens.hidden.new_empty(tokens.hidden.shape[0], width)


def _over_tiles(product: Kernel, head: Head, tokens: Tokens, *arguments: Any) -> None:
    tiles, count = tiles_for(head.weight.device), tokens.hidden.shape[0]
    tile = tiles.dense
    described = tiles.copy_engine and head.dim % 8 == 0
    product[(tiles.programs(tile, ceil_div(count, ROWS.value) * _parts(head)),)](
        operand(tokens.hidden, ROWS.value, tile.step, described),
        operand(head.weight, tile.cols, tile.step, described),
        *(head.bias, count, head.vocab, head.dim, head.scale, head.softcap, *low_rank(head, tokens)),
        *(tokens.labels, *arguments),
        DESCRIBED=described,
        BAND=tile.band,
        PERSISTENT=tile.resident > 0 and described and head.up is None,
        **tile.options(),
    )


def _statistics(head: Head, tokens: Tokens, asked: Asked, exps: Tensor | None) -> tuple[Tensor, Tensor]:
    parts = _parts(head)
    partials = Partials.like(
        tokens.hidden.new_empty(tokens.hidden.shape[0], parts, dtype=torch.float32), asked
    )
    _over_tiles(_exponentiate, head, tokens, asked.entry_weights, *partials, exps)
    return summarize(head, tokens, partials, range(parts)), partials.lse


def _finished(
    exps: Tensor,
    partial_lse: Tensor,
    head: Head,
    tokens: Tokens,
    asked: Asked,
    stats: Tensor,
    upstream: Upstream,
) -> LogitGradient:
    if upstream.entropy is not None or (upstream.logit_sum is not None and head.softcap is not None):
        # These need the logits or the cap's slope, which 16-bit exponentials do not give back.
        return logit_gradient(0, head, tokens, asked, stats, upstream, exps)
    tiles, count = tiles_for(exps.device), exps.shape[0]
    factors, scaled_hidden = stats.new_empty(count, 1), torch.empty_like(tokens.hidden)
    _finish[(count,)](
        *(exps, partial_lse, tokens.hidden, tokens.labels, asked.entry_weights, stats),
        *(*unpacked(upstream)[:3], upstream.logit_sum),
        *(factors, scaled_hidden, head.vocab, head.dim, head.scale, head.softcap),
        COLS=tiles.dense.cols,
        WIDTH=1024,
    )
    return LogitGradient(exps[:, : head.vocab], factors, scaled_hidden)
