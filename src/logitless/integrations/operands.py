"""The tensors that one call of a head multiplies."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Operands(NamedTuple):
    """`hidden @ weight.T + bias + features @ up.T`. The last term is a LoRA head's."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    features: Tensor | None = None
    up: Tensor | None = None

    @property
    def low_rank(self) -> tuple[Tensor, Tensor] | None:
        return None if self.features is None or self.up is None else (self.features, self.up)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the product has here and now."""
        device = self.weight.device.type
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype

    def first_entries(self, count: int | None) -> Self:
        """Without the entries that pad the vocabulary."""
        if count is None or count >= len(self.weight):
            return self  # the backward pass of a slice would copy the head's gradient
        bias, up = (None if rows is None else rows[:count] for rows in (self.bias, self.up))
        return self._replace(weight=self.weight[:count], bias=bias, up=up)
