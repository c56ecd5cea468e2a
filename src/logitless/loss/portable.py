"""The dense engine's blocks in plain PyTorch, for any device."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.head import Head
from logitless.loss.dense import Finish, LogitGradient
from logitless.loss.job import COUNTED, LSE, MISS, NLL, Tokens, Upstream

NAME = "portable"


def logit_bytes(head: Head) -> int:
    narrow_copy = 0 if head.weight.dtype == torch.float32 else 2
    return 4 + narrow_copy + (0 if head.softcap is None else 4)


def statistics_bytes(head: Head) -> int:
    return head.vocab * logit_bytes(head)


def chunk_tokens(head: Head) -> int:
    return max(512, 2**27 // statistics_bytes(head)) * (4 if head.weight.is_cuda else 1)


def statistics(head: Head, tokens: Tokens, entry_weights: Tensor | None) -> Tensor:
    return _exponentiate(head, head.logits(tokens.hidden), tokens, entry_weights)[0]


def statistics_for_backward(
    head: Head, tokens: Tokens, entry_weights: Tensor | None
) -> tuple[Tensor, Finish]:
    logits = head.logits(tokens.hidden)
    slope = _cap_slope(head, logits)
    stats, top = _exponentiate(head, logits, tokens, entry_weights)
    factor = torch.where(stats[:, COUNTED] > 0, top - stats[:, LSE], 0).exp_()
    return stats, partial(_finish, logits, factor, slope, 0)


def logit_gradient(
    head: Head, first: int, tokens: Tokens, entry_weights: Tensor | None, stats: Tensor, upstream: Upstream
) -> LogitGradient:
    logits = head.logits(tokens.hidden)
    slope = _cap_slope(head, logits)
    logits.sub_(torch.where(stats[:, COUNTED] > 0, stats[:, LSE], torch.inf)[:, None]).exp_()
    return _finish(logits, 1.0, slope, first, head, tokens, entry_weights, stats, upstream)


def rescale(source: Tensor, ratio: Tensor, target: Tensor) -> None:
    # In parts, because converting makes a float32 copy. As a vector, `ratio` makes the product float32.
    size = 2**26 if source.is_cuda else 2**18
    for part, out in zip(source.view(-1).split(size), target.view(-1).split(size), strict=True):
        torch.mul(part, ratio.view(1), out=out)


def _cap_slope(head: Head, logits: Tensor) -> Tensor | None:
    return None if head.softcap is None else (logits / head.softcap).square_().neg_().add_(1)


def _exponentiate(
    head: Head, logits: Tensor, tokens: Tokens, entry_weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The statistics and a `top`; `logits` becomes `exp(logits - top)`, with zero at the labels."""
    counted = tokens.labels != tokens.ignore_index
    labels = (tokens.labels * counted)[:, None]
    label_logit = logits.gather(1, labels)[:, 0]
    logit_sum = torch.zeros_like(label_logit) if entry_weights is None else logits @ entry_weights
    # Leaving the label out keeps a tiny loss accurate, as a ratio instead of a difference.
    top = logits.scatter_(1, labels, -torch.inf).amax(1).clamp_(min=-1e30)
    log_rest = logits.sub_(top[:, None]).exp_().sum(1).log_()
    odds = top - label_logit + log_rest
    lse = torch.logaddexp(top + log_rest, label_logit)
    columns = (F.softplus(odds), lse, odds.sigmoid(), label_logit, logit_sum, torch.ones_like(lse))
    return torch.where(counted[:, None], torch.stack(columns, 1), 0), top


def _finish(
    exps: Tensor,
    factor: Tensor | float,
    slope: Tensor | None,
    first: int,
    head: Head,
    tokens: Tokens,
    entry_weights: Tensor | None,
    stats: Tensor,
    upstream: Upstream,
) -> LogitGradient:
    """Turn `exps * factor`, the probabilities of the entries from `first` on, into the gradient."""
    counted = stats[:, COUNTED] > 0
    rate, at_label = upstream.nll, -upstream.nll * stats[:, MISS]
    if upstream.lse is not None:
        rate, at_label = rate + upstream.lse, at_label + upstream.lse * (-stats[:, NLL]).exp()
    exps *= torch.where(counted, rate * factor * head.scale, 0)[:, None]
    column = tokens.labels - first
    inside = counted & (column >= 0) & (column < head.vocab)
    column = (column * inside)[:, None]
    exps.scatter_(
        1, column, torch.where(inside[:, None], at_label[:, None] * head.scale, exps.gather(1, column))
    )
    if upstream.logit_sum is not None and entry_weights is not None:
        exps.addr_(torch.where(counted, upstream.logit_sum * head.scale, 0), entry_weights)
    if slope is not None:
        exps *= slope
    return LogitGradient(exps.to(tokens.hidden.dtype), None, tokens.hidden)
