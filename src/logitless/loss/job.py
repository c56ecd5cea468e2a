"""The engines' common language: a job goes in, per-token statistics and a backward pass come out."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.tiles import ceil_div

# Statistics are one float32 table `[tokens, STAT_COLUMNS]`, whose row is zero for an ignored token.
NLL = 0  # minus the label's log-probability
LSE = 1  # the log-sum-exp of the logits
MISS = 2  # one minus the label's probability, accurate however small
LABEL_LOGIT = 3
LOGIT_SUM = 4  # `logits @ Job.entry_weights`
COUNTED = 5  # one
STAT_COLUMNS = 6

Span = slice | Tensor  # some of a job's tokens


class Upstream(NamedTuple):
    """The result's gradient with respect to each token's statistics. Only `nll` may be strided."""

    nll: Tensor
    lse: Tensor | None = None
    logit_sum: Tensor | None = None

    def take(self, span: Span) -> "Upstream":
        return Upstream(*(None if part is None else part[span] for part in self))  # type: ignore[arg-type]


class Objective(Protocol):
    """What is computed from the statistics."""

    @property
    def scalar(self) -> bool:
        """Whether all tokens will receive one gradient, so that backward's work can be done early."""

    def upstream(self, stats: Tensor, labels: Tensor, grad: Tensor) -> Upstream:
        """The chain rule, from a gradient for each token's result or one for all."""


class Needs(NamedTuple):
    hidden: bool
    weight: bool
    bias: bool

    @property
    def head(self) -> bool:
        return self.weight or self.bias


class Gradients(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Tokens(NamedTuple):
    hidden: Tensor  # [tokens, dim]
    labels: Tensor  # [tokens], int64
    ignore_index: int

    def take(self, span: Span) -> "Tokens":
        return Tokens(self.hidden[span], self.labels[span], self.ignore_index)


class Job(NamedTuple):
    head: Head
    tokens: Tokens
    objective: Objective
    needs: Needs
    entry_weights: Tensor | None = None  # float32 [vocab]; asks for LOGIT_SUM
    workspace: int | None = None  # bytes
    active: Tensor | None = None  # the tokens to compute, in order, where ignored ones were dropped

    @property
    def count(self) -> int:
        return (self.tokens.labels if self.active is None else self.active).shape[0]

    @property
    def device(self) -> torch.device:
        return self.tokens.labels.device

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
Backward = Callable[[Job, Tensor], Gradients]
