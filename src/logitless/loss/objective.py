"""Cross-entropy as a function of the per-token statistics, and its chain rule."""

from typing import NamedTuple

import torch
from torch import Tensor

from logitless.head import Head
from logitless.loss.job import COUNTED, LOGIT_SUM, LSE, NLL, Upstream


class CrossEntropy(NamedTuple):
    reduction: str
    label_smoothing: float
    z_loss: float
    class_weight: Tensor | None
    entry_weights: Tensor | None  # the smoothing's share of the target, for each entry

    @staticmethod
    def over(
        head: Head, class_weight: Tensor | None, reduction: str, label_smoothing: float, z_loss: float
    ) -> "CrossEntropy":
        entry_weights = None
        if label_smoothing:
            ones = head.weight.new_ones(head.vocab, dtype=torch.float32)
            entry_weights = (ones if class_weight is None else class_weight) * (label_smoothing / head.vocab)
        return CrossEntropy(reduction, label_smoothing, z_loss, class_weight, entry_weights)

    @property
    def scalar(self) -> bool:
        return self.reduction != "none"

    def value(self, stats: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The loss, and what it was divided by."""
        losses = self._label_share(stats[:, NLL], labels)
        if self.entry_weights is not None:
            losses = losses + (stats[:, LSE] * self.entry_weights.sum() - stats[:, LOGIT_SUM])
        if self.z_loss:
            losses = losses + self.z_loss * stats[:, LSE].square()
        if self.reduction == "none":
            return losses.clone(memory_format=torch.contiguous_format), None
        if self.reduction == "sum":
            return losses.sum(), None
        if self.class_weight is None:
            divisor = stats[:, COUNTED].sum().clamp_(min=1)
        else:
            divisor = (stats[:, COUNTED] * self._label_weights(labels)).sum()
            divisor.masked_fill_(divisor == 0, 1)
        return losses.sum() / divisor, divisor

    def upstream(self, stats: Tensor, labels: Tensor, grad: Tensor) -> Upstream:
        grad = grad.expand(labels.shape)
        of_lse = of_logit_sum = None
        if self.entry_weights is not None:
            of_lse, of_logit_sum = grad * self.entry_weights.sum(), -grad
        if self.z_loss:
            of_z = grad * stats[:, LSE] * (2 * self.z_loss)
            of_lse = of_z if of_lse is None else of_lse + of_z
        return Upstream(self._label_share(grad, labels), of_lse, of_logit_sum)

    def _label_share(self, x: Tensor, labels: Tensor) -> Tensor:
        if self.class_weight is not None:
            x = x * self._label_weights(labels)
        return x * (1 - self.label_smoothing) if self.label_smoothing else x

    def _label_weights(self, labels: Tensor) -> Tensor:
        assert self.class_weight is not None
        return self.class_weight[labels.clamp(0, len(self.class_weight) - 1)]
