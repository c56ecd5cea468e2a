"""The engines' common language: a job goes in, per-token statistics and a backward pass come out."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.tiles import ceil_div

# Statistics are one float32 table `[tokens, STAT_COLUMNS]`, whose row is zero for an ignored token.
NLL = 0  # minus the label's log-probability
LSE = 1  # the log-sum-exp of the logits
MISS = 2  # one minus the label's probability, accurate however small
LABEL_LOGIT = 3
LOGIT_SUM = 4  # `logits @ Asked.entry_weights`
COUNTED = 5  # one
ENTROPY = 6
ARGMAX = 7
TOP_LOGIT = 8
STAT_COLUMNS = 9
# A head with a teacher has these in place of the label's statistics.
DIVERGENCE, TEACHER_LSE, MEAN_LOG_RATIO = NLL, MISS, LABEL_LOGIT

Span = slice | Tensor  # some of a job's tokens


class Asked(NamedTuple):
    """The statistics that cost extra."""

    entry_weights: Tensor | None = None  # float32 [vocab], for LOGIT_SUM
    entropy: bool = False
    argmax: bool = False  # and TOP_LOGIT
    beta: float = 0.0  # which DIVERGENCE


class Upstream(NamedTuple):
    """The result's gradient with respect to each token's statistics. Only `nll` may be strided."""

    nll: Tensor
    lse: Tensor | None = None
    entropy: Tensor | None = None
    logit_sum: Tensor | None = None

    def take(self, span: Span) -> "Upstream":
        return Upstream(*(None if part is None else part[span] for part in self))  # type: ignore[arg-type]


class Objective(Protocol):
    """What is computed from the statistics."""

    @property
    def scalar(self) -> bool:
        """Whether all tokens will receive one gradient, so that backward's work can be done early."""

    def upstream(self, stats: Tensor, labels: Tensor, grad: Any) -> Upstream:
        """The chain rule, from the result's gradient."""


class Needs(NamedTuple):
    hidden: bool
    weight: bool
    bias: bool
    features: bool = False
    up: bool = False

    @property
    def head(self) -> bool:
        return self.weight or self.bias or self.up


class Gradients(NamedTuple):
    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    features: Tensor | None = None
    up: Tensor | None = None


class Tokens(NamedTuple):
    hidden: Tensor  # [tokens, dim]
    labels: Tensor  # [tokens], int64
    ignore_index: int
    features: Tensor | None = None  # [tokens, rank], against `Head.up`
    teacher: Tensor | None = None  # the hidden states of `Head.teacher`

    def take(self, span: Span) -> "Tokens":
        extras = (None if extra is None else extra[span] for extra in (self.features, self.teacher))
        return Tokens(self.hidden[span], self.labels[span], self.ignore_index, *extras)


class Job(NamedTuple):
    head: Head
    tokens: Tokens
    objective: Objective
    needs: Needs
    asked: Asked = Asked()
    workspace: int | None = None  # bytes
    active: Tensor | None = None  # the tokens to compute, in order, where ignored ones were dropped

    @property
    def count(self) -> int:  # type: ignore[override]
        return (self.tokens.labels if self.active is None else self.active).shape[0]

    @property
    def device(self) -> torch.device:
        return self.tokens.labels.device

    def inputs(self) -> Gradients:
        """The differentiable tensors, in their gradients' places."""
        head, tokens = self.head, self.tokens
        return Gradients(tokens.hidden, head.weight, head.bias, tokens.features, head.up)

    def spans(self, most: int) -> list[Span]:
        """The active tokens in even chunks of at most `most`."""
        size = ceil_div(self.count, ceil_div(self.count, most))
        size = min(most, size + -size % 128)
        cuts = [slice(start, start + size) for start in range(0, self.count, size)]
        return [cut if self.active is None else self.active[cut] for cut in cuts]

    def per_token(self, width: int, dtype: torch.dtype) -> Tensor:
        """A table to fill in for the active tokens; the others' rows are zero."""
        allocate = torch.empty if self.active is None else torch.zeros
        return allocate(self.tokens.labels.shape[0], width, dtype=dtype, device=self.device)


# Takes the job again, since holding its tensors would defeat checkpointing and sharding. Runs once.
Backward = Callable[[Job, Any], Gradients]
