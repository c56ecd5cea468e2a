"""A few tokens' exact logits: will the screen pay, in which order, and was it right?"""

from typing import NamedTuple

import torch
from torch import Tensor

from logitless.loss.job import Job

PROBED = 15  # with the mean hidden state, one 16-row product
_SAMPLED_ROWS = 1024
# int8 logits err by about 1.3% of their spread, which past this would be noticeable.
_WIDEST_LOGITS = 16.0


class Probe(NamedTuple):
    rows: Tensor
    nll: Tensor
    stock_error: Tensor  # of a token's loss, from rounding logits to bfloat16
    mean_logits: Tensor  # [vocab]
    hidden_std: Tensor
    hidden_mean: Tensor
    density: Tensor  # the share of the vocabulary that a tile of tokens will need; NaN if hopeless


def moments(sample: Tensor) -> tuple[Tensor, Tensor]:
    return torch.std_mean(sample.float(), 0, correction=0)


def spaced(rows: Tensor, count: int = _SAMPLED_ROWS) -> Tensor:
    # An odd stride does not lock on to one position of equal-length sequences.
    stride = len(rows) // count
    return rows[:: max(1, stride - 1 + stride % 2)][:count]


def probe(job: Job, active: Tensor) -> Probe:
    hidden = job.tokens.hidden
    std, mean = moments(hidden[spaced(active)])
    rows = spaced(active[len(active) // (2 * PROBED) :], PROBED)
    logits = job.head.logits(torch.cat([hidden[rows], mean[None].to(hidden.dtype)]))
    logits, mean_logits = logits[:-1], logits[-1].clone()

    labels = job.tokens.labels[rows, None]
    label_logit = logits.gather(1, labels)[:, 0]
    width = logits[0].nan_to_num(neginf=0).std()
    top = logits.scatter_(1, labels, -torch.inf).amax(1)
    rest = logits.sub_(top[:, None]).exp_().sum(1)
    odds = top - label_logit + rest.log()
    miss = odds.sigmoid()
    size = torch.linalg.vector_norm(miss)
    norms = torch.linalg.vector_norm(logits.mul_((miss / (rest * size))[:, None]), dim=0)

    # Drawing entries in proportion to `norms`, up to certainty at `cut`, takes `mass / cut` of them
    # and leaves a variance of at most `mass * cut`; with a heavier tail the cut must fall.
    cut, variance = 2.0**-11, 4e-5
    mass = norms.clamp_(max=cut).sum()
    entries = mass * torch.clamp(mass / variance, min=1 / cut)
    # On real text, 128 tokens need about four times the entries that these few do.
    density = torch.where(width < _WIDEST_LOGITS, entries * (4 / job.head.vocab), torch.nan)
    stock_error = (miss * label_logit).square().mean().sqrt() * 2.0**-10
    return Probe(rows, torch.nn.functional.softplus(odds), stock_error, mean_logits, std, mean, density)
