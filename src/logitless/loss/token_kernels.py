"""Per-token Triton code that the dense and the screened engine share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.product import LOG2E, to_logits
from logitless.kernels.softmax import NOTHING, log1p_exp_negative, log_sum_exp
from logitless.kernels.tiles import ceil_div, tiles_for
from logitless.loss import job
from logitless.loss.job import Tokens

NLL, LSE, MISS = tl.constexpr(job.NLL), tl.constexpr(job.LSE), tl.constexpr(job.MISS)
LABEL_LOGIT, LOGIT_SUM = tl.constexpr(job.LABEL_LOGIT), tl.constexpr(job.LOGIT_SUM)
COUNTED, STAT_COLUMNS = tl.constexpr(job.COUNTED), tl.constexpr(job.STAT_COLUMNS)
_STRIDE = tl.constexpr(1024)


@kernel("tokens", "vocab", "parts", "row_stride", "ignore_index")
def _summarize(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    partial_lse: tl.tensor,
    partial_sums: tl.tensor,
    stats: tl.tensor,
    tokens: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    parts: tl.tensor,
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

    products = tl.zeros((HEIGHT, _STRIDE), tl.float32)
    for start in range(0, dim, _STRIDE):
        inside = counted[:, None] & (k < dim - start)
        h = tl.load(hidden + t[:, None] * dim + start + k, inside, 0.0).to(tl.float32)
        products += h * tl.load(weight + label[:, None] * dim + start + k, inside, 0.0).to(tl.float32)
    label_logit = tl.where(known, to_logits(tl.sum(products, 1), label, bias, scale, softcap), float("nan"))

    rest = tl.full((HEIGHT,), NOTHING, tl.float32)
    logit_sum = tl.zeros((HEIGHT,), tl.float32)
    for start in range(0, parts, _STRIDE):
        offsets, inside = t[:, None] * row_stride + start + k, counted[:, None] & (k < parts - start)
        rest = log_sum_exp(tl.load(partial_lse + offsets, inside, NOTHING), rest)
        if partial_sums is not None:
            logit_sum += tl.sum(tl.load(partial_sums + offsets, inside, 0.0), 1)

    odds = rest - label_logit
    excess = log1p_exp_negative(tl.abs(odds))
    row = stats + t * STAT_COLUMNS
    tl.store(row + NLL, tl.where(counted, tl.where(odds > 0, odds, 0.0) + excess, 0.0))
    tl.store(row + LSE, tl.where(counted, tl.where(odds > 0, rest, label_logit) + excess, 0.0))
    tl.store(row + MISS, tl.where(counted, tl.exp(tl.where(odds > 0, 0.0, odds) - excess), 0.0))
    tl.store(row + LABEL_LOGIT, tl.where(counted, label_logit, 0.0))
    tl.store(row + LOGIT_SUM, logit_sum)
    tl.store(row + COUNTED, counted.to(tl.float32))


def summarize(head: Head, tokens: Tokens, partial_lse: Tensor, partial_sums: Tensor | None = None) -> Tensor:
    """The statistics, from `[tokens, parts]` log-sum-exps that together cover every entry but the label.

    Keeping the label apart makes a tiny loss a ratio instead of a difference.
    """
    count, parts = partial_lse.shape
    stats = torch.empty(count, job.STAT_COLUMNS, dtype=torch.float32, device=partial_lse.device)
    height = tiles_for(stats.device).row_elements // (8 * _STRIDE.value)
    _summarize[(ceil_div(count, height),)](
        *(tokens.hidden, head.weight, head.bias, tokens.labels, partial_lse, partial_sums, stats),
        *(count, head.vocab, head.dim, parts, partial_lse.stride(0), tokens.ignore_index),
        *(head.scale, head.softcap),
        HEIGHT=height,
        debug=True,  # keeps the device assertion
        sanitize_overflow=False,
    )
    return stats


@triton.jit
def others(logits: tl.tensor, labels: tl.tensor, entries: tl.tensor, real: tl.tensor) -> tl.tensor:
    """A tile of logits with nothing at each token's label, nor at the entries that are not `real`."""
    logits += tl.where(real, 0.0, NOTHING)[None, :]
    return tl.where(entries[None, :] == labels.to(tl.int32)[:, None], NOTHING, logits)


@triton.jit
def token_upstream(
    t: tl.tensor, stats: tl.tensor, of_nll: tl.tensor, nll_stride: tl.tensor, of_lse: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For valid tokens `t`: the log-sum-exp, the gradient per unit of probability, and that of the label.

    An ignored token gets an infinite log-sum-exp, and so no probability anywhere.
    """
    row = stats + t.to(tl.int64) * STAT_COLUMNS
    counted = tl.load(row + COUNTED) > 0
    rate = tl.where(counted, tl.load(of_nll + t.to(tl.int64) * nll_stride), 0.0)
    at_label = -rate * tl.load(row + MISS)
    if of_lse is not None:
        lse_rate = tl.where(counted, tl.load(of_lse + t), 0.0)
        rate += lse_rate
        at_label += lse_rate * tl.exp(-tl.load(row + NLL))
    return tl.where(counted, tl.load(row + LSE), float("inf")), rate, at_label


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
) -> tl.tensor:
    """The gradient with respect to the `[t, entries]` tile of logits."""
    lse, rate, at_label = token_upstream(t, stats, of_nll, nll_stride, of_lse)
    gradient = tl.exp2(logits * LOG2E - (lse * LOG2E)[:, None]) * rate[:, None]
    return tl.where(
        entries[None, :] == tl.load(labels + t).to(tl.int32)[:, None], at_label[:, None], gradient
    )
