"""The dense engine's blocks in plain PyTorch, for any device."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.head import Head
from logitless.loss.blocks import Finish, LogitGradient
from logitless.loss.job import COUNTED, ENTROPY, LABEL_LOGIT, LSE, MISS, NLL, Asked, Tokens, Upstream

NAME = "portable"
_SCRATCH_ELEMENTS = 2**22


def logit_bytes(head: Head) -> int:
    narrow_copy = 0 if head.weight.dtype == torch.float32 else 2
    return 4 + narrow_copy + (0 if head.softcap is None else 4)


def statistics_bytes(head: Head) -> int:
    return head.vocab * logit_bytes(head)


def chunk_tokens(head: Head) -> int:
    return max(512, 2**27 // statistics_bytes(head)) * (4 if head.weight.is_cuda else 1)


def statistics(head: Head, tokens: Tokens, asked: Asked) -> Tensor:
    return _exponentiate(head.logits(tokens.hidden, tokens.features), tokens, asked)[0]


def statistics_for_backward(head: Head, tokens: Tokens, asked: Asked) -> tuple[Tensor, Finish]:
    logits = head.logits(tokens.hidden, tokens.features)
    slope = cap_slope(head, logits)
    stats, top = _exponentiate(logits, tokens, asked)
    return stats, partial(_finish, logits, _probability(top, stats), slope, 0)


def logit_gradient(
    first: int, head: Head, tokens: Tokens, asked: Asked, stats: Tensor, upstream: Upstream
) -> LogitGradient:
    logits = head.logits(tokens.hidden, tokens.features)
    slope = cap_slope(head, logits)
    logits.sub_(torch.where(stats[:, COUNTED] > 0, stats[:, LSE], torch.inf)[:, None]).exp_()
    return _finish(
        logits, _probability(stats[:, LSE], stats), slope, first, head, tokens, asked, stats, upstream
    )


def rescale(source: Tensor, ratio: Tensor, target: Tensor) -> None:
    # In parts, because converting makes a float32 copy. As a vector, `ratio` makes the product float32.
    size = 2**26 if source.is_cuda else 2**18
    for part, out in zip(source.view(-1).split(size), target.view(-1).split(size), strict=True):
        torch.mul(part, ratio.view(1), out=out)


def _probability(logit: Tensor, stats: Tensor) -> Tensor:
    """Going by way of the label avoids the rounding of a large log-sum-exp, which float32 would notice."""
    finer = logit - stats[:, LABEL_LOGIT] - stats[:, NLL]
    log_p = torch.where(stats[:, NLL] < stats[:, LSE].abs(), finer, logit - stats[:, LSE])
    return log_p.exp_().masked_fill_(stats[:, COUNTED] == 0, 0)


def cap_slope(head: Head, logits: Tensor) -> Tensor | None:
    return None if head.softcap is None else (logits / head.softcap).square_().neg_().add_(1)


def _in_parts(*tables: Tensor) -> "zip[tuple[Tensor, ...]]":
    """A few rows of each at a time, for steps that need a temporary."""
    rows = max(1, min(_SCRATCH_ELEMENTS // tables[0].shape[1], len(tables[0]) // 16))
    return zip(*(table.split(rows) for table in tables), strict=True)


def _exponentiate(logits: Tensor, tokens: Tokens, asked: Asked) -> tuple[Tensor, Tensor]:
    """The statistics and a `top`; `logits` becomes `exp(logits - top)`, with zero at the labels."""
    counted = tokens.labels != tokens.ignore_index
    labels = (tokens.labels * counted)[:, None]
    label_logit = logits.gather(1, labels)[:, 0]
    logit_sum = entropy = best = argmax = torch.zeros_like(label_logit)
    if asked.entry_weights is not None:
        logit_sum = logits @ asked.entry_weights
    if asked.argmax:
        best, argmax = logits.max(1)
    # Leaving the label out keeps a tiny loss accurate, as a ratio instead of a difference.
    top = logits.scatter_(1, labels, -torch.inf).amax(1).clamp_(min=-1e30)
    rest = logits.sub_(top[:, None]).exp_().sum(1)
    odds = top - label_logit + rest.log()
    nll, miss, lse = F.softplus(odds), odds.sigmoid(), torch.logaddexp(top + rest.log(), label_logit)
    if asked.entropy:
        of_rest = (
            torch.cat([torch.special.entr(part).sum(1) for (part,) in _in_parts(logits)]) / rest + rest.log()
        )
        entropy = torch.where(miss == 0, 0, miss * (of_rest + F.softplus(-odds)))
        entropy += torch.where(nll.isposinf(), 0, nll * (-nll).exp())
    columns = (nll, lse, miss, label_logit, logit_sum, torch.ones_like(lse), entropy, argmax.float(), best)
    return torch.where(counted[:, None], torch.stack(columns, 1), 0), top


def _finish(
    exps: Tensor,
    factor: Tensor,
    slope: Tensor | None,
    first: int,
    head: Head,
    tokens: Tokens,
    asked: Asked,
    stats: Tensor,
    upstream: Upstream,
) -> LogitGradient:
    """Turn `exps * factor`, the probabilities of the entries from `first` on, into the gradient."""
    counted, hit = stats[:, COUNTED] > 0, (-stats[:, NLL]).exp()

    def scaled(per_token: Tensor) -> Tensor:
        return torch.where(counted, per_token * head.scale, 0)[:, None]

    rate, at_label = upstream.nll, -upstream.nll * stats[:, MISS]
    if upstream.lse is not None:
        rate, at_label = rate + upstream.lse, at_label + upstream.lse * hit
    if upstream.entropy is None:
        exps *= scaled(rate * factor)
    else:
        rate = rate - upstream.entropy * stats[:, ENTROPY]
        at_label = at_label + upstream.entropy * hit * (stats[:, NLL].clamp(max=1e3) - stats[:, ENTROPY])
        for part, part_rate, tilt in _in_parts(
            exps.mul_(factor[:, None]), scaled(rate), scaled(upstream.entropy)
        ):
            surprise = torch.special.entr(part)
            part.mul_(part_rate).addcmul_(surprise, tilt)
    column = tokens.labels - first
    inside = (counted & (column >= 0) & (column < head.vocab))[:, None]
    column = column[:, None] * inside
    exps.scatter_(1, column, torch.where(inside, scaled(at_label), exps.gather(1, column)))
    if upstream.logit_sum is not None and asked.entry_weights is not None:
        exps.addr_(scaled(upstream.logit_sum)[:, 0], asked.entry_weights[first : first + head.vocab])
    if slope is not None:
        exps *= slope
    return LogitGradient(exps.to(tokens.hidden.dtype))
