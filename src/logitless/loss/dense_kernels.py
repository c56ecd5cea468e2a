"""The dense engine's blocks in Triton.

The first product's epilogue stores `exp(logits)` in 16 bits. bfloat16 has the range to leave those
unnormalised, with each token's factor moved onto the small operand of the other two products, so the
block is never passed over again. Rows outside that range, and all of float16's, are rescaled in place.
"""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.product import through_cap
from logitless.kernels.softmax import NOTHING
from logitless.kernels.tiles import ceil_div, round_up, tiles_for
from logitless.loss.blocks import Finish, LogitGradient
from logitless.loss.dense_tiles import UNSHIFTED_RANGE, differentiate, exp_shift, exponentiate, parts_of
from logitless.loss.job import Asked, Tokens, Upstream
from logitless.loss.token_kernels import (
    LABEL_LOGIT,
    STAT_COLUMNS,
    Partials,
    summarize,
    token_upstream,
    uniform_upstream,
    unpacked,
)

NAME = "dense"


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
    in_range = (tl.abs(lse) < UNSHIFTED_RANGE) & (tl.abs(at_label) < 1024 * tl.abs(rate))
    for start in range(0, parts, WIDTH):
        shifts = exp_shift(tl.load(row_lse + start + k, k < parts - start, NOTHING), exps)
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
            gain = tl.where(tile_lse == NOTHING, 0.0, rate * tl.exp(exp_shift(tile_lse, exps) - lse))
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
    return 4 * len(Partials._fields) * parts_of(head)


def chunk_tokens(head: Head) -> int:
    return max(4096, 2**29 // head.vocab)


def statistics(head: Head, tokens: Tokens, asked: Asked) -> Tensor:
    return exponentiated(head, tokens, asked, None)[0]


def statistics_for_backward(head: Head, tokens: Tokens, asked: Asked) -> tuple[Tensor, Finish]:
    exps = empty_block(head, tokens)
    stats, partial_lse = exponentiated(head, tokens, asked, exps)
    return stats, partial(finished, exps, partial_lse)


def logit_gradient(
    first: int,
    head: Head,
    tokens: Tokens,
    asked: Asked,
    stats: Tensor,
    upstream: Upstream,
    block: Tensor | None = None,
) -> LogitGradient:
    block = empty_block(head, tokens) if block is None else block
    differentiate(first, head, tokens, asked, stats, upstream, block)
    return LogitGradient(_real(block, head))


def empty_block(head: Head, tokens: Tokens) -> Tensor:
    width = round_up(head.vocab, tiles_for(head.weight.device).dense.cols)
    return tokens.hidden.new_empty(tokens.hidden.shape[0], width)


def _real(block: Tensor, head: Head) -> Tensor:
    return block if block.shape[1] == head.vocab else block[:, : head.vocab]


def exponentiated(head: Head, tokens: Tokens, asked: Asked, exps: Tensor | None) -> tuple[Tensor, Tensor]:
    """The statistics, and each tile's log-sum-exp."""
    parts = parts_of(head)
    partials = Partials.like(
        tokens.hidden.new_empty(tokens.hidden.shape[0], parts, dtype=torch.float32), asked
    )
    exponentiate(head, tokens, asked, exps, partials)
    return summarize(head, tokens, partials, range(parts)), partials.lse


def finished(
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
    return LogitGradient(_real(exps, head), factors, scaled_hidden)
