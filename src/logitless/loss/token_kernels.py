"""Per-token Triton code that the dense and the screened engine share."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.product import LOG2E, to_logits
from logitless.kernels.softmax import NOTHING, best_of, better, entropy_share, log_sum_exp, softplus
from logitless.kernels.tiles import ceil_div, tiles_for
from logitless.loss import job
from logitless.loss.job import Asked, Tokens, Upstream

NLL, LSE, MISS = tl.constexpr(job.NLL), tl.constexpr(job.LSE), tl.constexpr(job.MISS)
LABEL_LOGIT, LOGIT_SUM = tl.constexpr(job.LABEL_LOGIT), tl.constexpr(job.LOGIT_SUM)
ENTROPY, ARGMAX, TOP_LOGIT = tl.constexpr(job.ENTROPY), tl.constexpr(job.ARGMAX), tl.constexpr(job.TOP_LOGIT)
COUNTED, STAT_COLUMNS = tl.constexpr(job.COUNTED), tl.constexpr(job.STAT_COLUMNS)
_STRIDE = tl.constexpr(1024)


class Partials(NamedTuple):
    """Float32 `[tokens, parts]` results for parts of the vocabulary.

    The log-sum-exps and entropies leave the label out, which makes a tiny loss a ratio instead of a
    difference. The others include it.
    """

    lse: Tensor
    entropy: Tensor | None
    top: Tensor | None
    argmax: Tensor | None
    logit_sum: Tensor | None

    @staticmethod
    def like(lse: Tensor, asked: Asked) -> "Partials":
        wanted = (asked.entropy, asked.argmax, asked.argmax, asked.entry_weights is not None)
        return Partials(lse, *[lse.new_empty(lse.shape) if want else None for want in wanted])


@triton.jit
def _row_products(
    a: tl.tensor, a_rows: tl.tensor, b: tl.tensor, b_rows: tl.tensor, live: tl.tensor, dim: tl.tensor
) -> tl.tensor:
    k = tl.arange(0, _STRIDE)[None, :]
    products = tl.zeros((a_rows.shape[0], _STRIDE), tl.float32)
    for start in range(0, dim, _STRIDE):
        inside = live[:, None] & (k < dim - start)
        left = tl.load(a + a_rows[:, None] * dim + start + k, inside, 0.0).to(tl.float32)
        products += left * tl.load(b + b_rows[:, None] * dim + start + k, inside, 0.0).to(tl.float32)
    return tl.sum(products, 1)


@kernel("tokens", "vocab", "first", "last", "row_stride", "ignore_index", "rank")
def _summarize(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    partial_lse: tl.tensor,
    partial_entropy: tl.tensor,
    partial_top: tl.tensor,
    partial_argmax: tl.tensor,
    partial_sums: tl.tensor,
    features: tl.tensor,
    up: tl.tensor,
    rank: tl.tensor,
    stats: tl.tensor,
    tokens: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    row_stride: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    HEIGHT: tl.constexpr,
) -> None:
    t = tl.minimum(tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tokens - 1).to(tl.int64)
    k = tl.arange(0, _STRIDE)[None, :]
    label = tl.load(labels + t)
    counted = label != ignore_index
    known = (label >= 0) & (label < vocab)
    tl.device_assert(known | ~counted, "logitless: a label is outside the vocabulary and is not ignore_index")
    label = tl.where(known, label, 0)

    products = _row_products(hidden, t, weight, label, counted, dim)
    if up is not None:
        products += _row_products(features, t, up, label, counted, rank)
    label_logit = tl.where(known, to_logits(products, label, bias, scale, softcap), float("nan"))

    rest, top = tl.full((HEIGHT,), NOTHING, tl.float32), tl.full((HEIGHT,), NOTHING, tl.float32)
    logit_sum, entropy, argmax = tl.zeros_like(rest), tl.zeros_like(rest), tl.zeros_like(rest)
    for start in range(first, last, _STRIDE):
        at, inside = t[:, None] * row_stride + start + k, counted[:, None] & (k < last - start)
        rest = log_sum_exp(tl.load(partial_lse + at, inside, NOTHING), rest)
        if partial_sums is not None:
            logit_sum += tl.sum(tl.load(partial_sums + at, inside, 0.0), 1)
        if partial_top is not None:
            part_top, part_best = best_of(
                tl.load(partial_top + at, inside, NOTHING), tl.load(partial_argmax + at, inside, 0.0)
            )
            top, argmax = better(top, argmax, part_top, part_best)

    odds = rest - label_logit
    nll, log_miss = softplus(odds), -softplus(-odds)
    if partial_entropy is not None:
        for start in range(first, last, _STRIDE):
            at, inside = t[:, None] * row_stride + start + k, counted[:, None] & (k < last - start)
            part_lse, within = (
                tl.load(partial_lse + at, inside, NOTHING),
                tl.load(partial_entropy + at, inside, 0.0),
            )
            entropy += tl.sum(entropy_share(part_lse, within, rest[:, None]), 1)
        entropy = entropy_share(log_miss, entropy, 0.0) + entropy_share(-nll, 0.0, 0.0)

    row = stats + t * STAT_COLUMNS
    tl.store(row + NLL, tl.where(counted, nll, 0.0))
    tl.store(row + LSE, tl.where(counted, tl.where(odds > 0, rest - log_miss, label_logit + nll), 0.0))
    tl.store(row + MISS, tl.where(counted, tl.exp(log_miss), 0.0))
    tl.store(row + LABEL_LOGIT, tl.where(counted, label_logit, 0.0))
    tl.store(row + LOGIT_SUM, logit_sum)
    tl.store(row + COUNTED, counted.to(tl.float32))
    tl.store(row + ENTROPY, tl.where(~counted | (entropy < 0), 0.0, entropy))
    tl.store(row + ARGMAX, argmax)
    tl.store(row + TOP_LOGIT, tl.where(counted, top, 0.0))


def summarize(head: Head, tokens: Tokens, partials: Partials, parts: range) -> Tensor:
    """The statistics, from those `parts` that together cover the vocabulary."""
    count, stride = partials.lse.shape
    stats = partials.lse.new_empty(count, job.STAT_COLUMNS)
    height = tiles_for(stats.device).row_elements // (8 * _STRIDE.value)
    _summarize[(ceil_div(count, height),)](
        *(tokens.hidden, head.weight, head.bias, tokens.labels, *partials, *low_rank(head, tokens), stats),
        *(count, head.vocab, head.dim, parts.start, parts.stop, stride, tokens.ignore_index),
        *(head.scale, head.softcap),
        HEIGHT=height,
        debug=True,  # keeps the device assertion
        sanitize_overflow=False,
    )
    return stats


def low_rank(head: Head, tokens: Tokens) -> tuple[Tensor | None, Tensor | None, int]:
    return tokens.features, head.up, 0 if head.up is None else head.up.shape[1]


def unpacked(upstream: Upstream) -> tuple[Tensor, int, Tensor | None, Tensor | None]:
    """As `token_upstream` takes it."""
    return upstream.nll, upstream.nll.stride(0), upstream.lse, upstream.entropy


@triton.jit
def only_real(logits: tl.tensor, real: tl.tensor) -> tl.tensor:
    return logits + tl.where(real, 0.0, NOTHING)[None, :]


@triton.jit
def others(logits: tl.tensor, labels: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """A tile of logits with nothing at each token's label."""
    return tl.where(entries[None, :] == labels.to(tl.int32)[:, None], NOTHING, logits)


@triton.jit
def token_upstream(
    t: tl.tensor,
    stats: tl.tensor,
    of_nll: tl.tensor,
    nll_stride: tl.tensor,
    of_lse: tl.tensor,
    of_entropy: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For valid tokens `t`: `lse`, `rate`, `tilt`, and the gradient at the label.

    At any other entry the gradient is `p * (rate - tilt * log(p))`. An ignored token gets an infinite
    log-sum-exp, and so no probability anywhere.
    """
    row = stats + t.to(tl.int64) * STAT_COLUMNS
    counted = tl.load(row + COUNTED) > 0
    rate = tl.where(counted, tl.load(of_nll + t.to(tl.int64) * nll_stride), 0.0)
    at_label, tilt = -rate * tl.load(row + MISS), rate * 0
    if of_lse is not None:
        lse_rate = tl.where(counted, tl.load(of_lse + t), 0.0)
        rate += lse_rate
        at_label += lse_rate * tl.exp(-tl.load(row + NLL))
    if of_entropy is not None:
        tilt = tl.where(counted, tl.load(of_entropy + t), 0.0)
        nll, entropy = tl.minimum(tl.load(row + NLL), 200.0), tl.load(row + ENTROPY)
        rate -= tilt * entropy
        at_label += tilt * tl.exp(-nll) * (nll - entropy)
    return tl.where(counted, tl.load(row + LSE), float("inf")), rate, tilt, at_label


@triton.jit
def uniform_upstream(t: tl.tensor, stats: tl.tensor, of_logit_sum: tl.tensor) -> tl.tensor:
    """The gradient per unit of entry weight."""
    counted = tl.load(stats + t.to(tl.int64) * STAT_COLUMNS + COUNTED) > 0
    return tl.where(counted, tl.load(of_logit_sum + t), 0.0)


@triton.jit
def softmax_gradient(
    logits: tl.tensor,
    t: tl.tensor,
    entries: tl.tensor,
    labels: tl.tensor,
    stats: tl.tensor,
    of_nll: tl.tensor,
    nll_stride: tl.tensor,
    of_lse: tl.tensor,
    of_entropy: tl.tensor,
) -> tl.tensor:
    """The gradient with respect to the `[t, entries]` tile of logits."""
    lse, rate, tilt, at_label = token_upstream(t, stats, of_nll, nll_stride, of_lse, of_entropy)
    log2_p = logits * LOG2E - (lse * LOG2E)[:, None]
    if of_entropy is None:
        gradient = tl.exp2(log2_p) * rate[:, None]
    else:
        gradient = tl.exp2(log2_p) * (rate[:, None] - (tilt / LOG2E)[:, None] * tl.maximum(log2_p, -200.0))
    return tl.where(
        entries[None, :] == tl.load(labels + t).to(tl.int32)[:, None], at_label[:, None], gradient
    )
