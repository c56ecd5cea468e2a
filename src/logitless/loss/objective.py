"""What is returned from the per-token statistics, and its chain rule."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.head import Head
from logitless.loss.job import ARGMAX, COUNTED, ENTROPY, LOGIT_SUM, LSE, NLL, TOP_LOGIT, Upstream

# The results, and how their gradients become the one that `upstream` takes.
Results = tuple[list[Tensor], Callable[[list[Any]], Any]]
RESULT_COLUMNS = (NLL, LSE, ENTROPY, LOGIT_SUM, ARGMAX, TOP_LOGIT)  # the first four as in `Upstream`


class Statistics(NamedTuple):
    """The statistics themselves."""

    entry_weights: Tensor | None
    entropy: bool

    @property
    def scalar(self) -> bool:
        return False

    def results(self, stats: Tensor, labels: Tensor) -> Results:
        return [
            stats[:, column].clone(memory_format=torch.contiguous_format) for column in RESULT_COLUMNS
        ], list

    def upstream(self, stats: Tensor, labels: Tensor, grad: list[Tensor | None]) -> Upstream:
        computed = (True, self.entropy, self.entry_weights is not None)
        others = (
            x.contiguous() if x is not None and used else None
            for x, used in zip(grad[1:4], computed, strict=True)
        )
        return Upstream(stats.new_zeros(len(stats)) if grad[0] is None else grad[0], *others)


def smoothing_weights(
    weight: Tensor, class_weight: Tensor | None, smoothing: float, vocab: int
) -> Tensor | None:
    """The smoothing's share of the target, for each row of `weight`."""
    if not smoothing:
        return None
    return (weight.new_ones(len(weight), dtype=torch.float32) if class_weight is None else class_weight) * (
        smoothing / vocab
    )


class CrossEntropy(NamedTuple):
    """With no options it only reduces the first statistic, and so serves a divergence too."""

    reduction: str
    label_smoothing: float
    z_loss: float
    class_weight: Tensor | None
    entry_weights: Tensor | None

    @staticmethod
    def over(
        head: Head, class_weight: Tensor | None, reduction: str, label_smoothing: float, z_loss: float
    ) -> "CrossEntropy":
        entry_weights = smoothing_weights(head.weight, class_weight, label_smoothing, head.vocab)
        return CrossEntropy(reduction, label_smoothing, z_loss, class_weight, entry_weights)

    @property
    def scalar(self) -> bool:
        return self.reduction != "none"

    def results(self, stats: Tensor, labels: Tensor) -> Results:
        losses = self._label_share(stats[:, NLL], labels)
        if self.entry_weights is not None:
            losses = losses + (stats[:, LSE] * self.entry_weights.sum() - stats[:, LOGIT_SUM])
        if self.z_loss:
            losses = losses + self.z_loss * stats[:, LSE].square()
        if self.reduction == "none":
            return [losses.clone(memory_format=torch.contiguous_format)], itemgetter(0)
        if self.reduction == "sum":
            return [losses.sum()], itemgetter(0)
        counted = stats.detach()[:, COUNTED] if stats.requires_grad else stats[:, COUNTED]
        if self.class_weight is None:
            divisor = counted.sum().clamp_(min=1)
        else:
            divisor = (counted * self._label_weights(labels)).sum()
            divisor.masked_fill_(divisor == 0, 1)
        return [losses.sum() / divisor], lambda grads: grads[0] / divisor

    def upstream(self, stats: Tensor, labels: Tensor, grad: Tensor) -> Upstream:
        grad = grad.expand(labels.shape)
        of_lse = of_logit_sum = None
        if self.entry_weights is not None:
            of_lse, of_logit_sum = grad * self.entry_weights.sum(), -grad
        if self.z_loss:
            of_z = grad * stats[:, LSE] * (2 * self.z_loss)
            of_lse = of_z if of_lse is None else of_lse + of_z
        return Upstream(self._label_share(grad, labels), of_lse, None, of_logit_sum)

    def _label_share(self, x: Tensor, labels: Tensor) -> Tensor:
        if self.class_weight is not None:
            x = x * self._label_weights(labels)
        return x * (1 - self.label_smoothing) if self.label_smoothing else x

    def _label_weights(self, labels: Tensor) -> Tensor:
        assert self.class_weight is not None
        return self.class_weight[labels.clamp(0, len(self.class_weight) - 1)]
