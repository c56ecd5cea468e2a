"""The arguments of transformers' causal loss, and that loss on our engines."""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.integrations.operands import Operands
from logitless.integrations.tail import Tail
from logitless.loss import linear_cross_entropy


class Targets(NamedTuple):
    labels: Tensor
    aligned: bool
    ignore_index: int
    token_count: Tensor | int | None

    @classmethod
    def from_arguments(
        cls,
        labels: Any = None,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Self:
        """Read what `ForCausalLMLoss` takes after the logits."""
        aligned = shift_labels is not None
        return cls(
            labels if shift_labels is None else shift_labels, aligned, ignore_index, num_items_in_batch
        )

    def same_as(self, other: Self) -> bool:
        """Tensors are compared by identity: comparing their values would wait for the device."""
        return all(
            mine is theirs if isinstance(mine, Tensor) or isinstance(theirs, Tensor) else mine == theirs
            for mine, theirs in zip(self, other, strict=True)
        )

    def fit(self, hidden: Tensor) -> bool:
        labels = self.labels
        return (
            isinstance(labels, Tensor)
            and labels.dtype is torch.int64
            and labels.numel() == hidden.shape[:-1].numel()
        )

    def loss(self, operands: Operands, tail: Tail) -> Tensor:
        operands = operands.first_entries(tail.width)
        hidden = operands.hidden
        labels = self.labels.to(hidden.device)
        if not self.aligned:
            labels = F.pad(labels, (0, 1), value=self.ignore_index)[..., 1:]
        count = self.token_count
        loss = linear_cross_entropy(
            hidden,
            operands.weight,
            labels.reshape(hidden.shape[:-1]),
            bias=operands.bias,
            low_rank=operands.low_rank,
            logit_scale=tail.logit_scale,
            softcap=tail.softcap,
            ignore_index=self.ignore_index,
            reduction="mean" if count is None else "sum",
        )
        if count is None:
            return loss
        if isinstance(count, Tensor):
            count = count.to(loss.device)
        return loss / (count + (count == 0))  # no tokens, no loss
