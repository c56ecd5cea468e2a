"""Suppressed ids and the repetition penalty."""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.head import check_tensor


class Penalties(NamedTuple):
    suppress: Tensor | None = None  # bool, [vocab] or [rows, vocab]
    seen: Tensor | None = None  # bool, [rows, vocab]
    factor: float = 1.0

    def arguments(self) -> tuple[Any, ...]:
        """As the kernels take them."""
        by_row = self.suppress is not None and self.suppress.ndim == 2
        return self.suppress, self.suppress.shape[1] if self.suppress is not None and by_row else 0, *self[1:]

    def of_rows(self, span: slice) -> "Penalties":
        suppress, seen = (x if x is None or x.ndim == 1 else x[span] for x in self[:2])
        return Penalties(suppress, seen, self.factor)

    def apply(self, logits: Tensor) -> Tensor:
        if self.seen is not None:
            lowered = torch.where(logits < 0, logits * self.factor, logits * (1 / self.factor))
            logits = torch.where(self.seen, lowered, logits)
        return logits if self.suppress is None else logits.masked_fill(self.suppress, -torch.inf)


_NONE = Penalties()


def checked_penalties(
    hidden: Tensor, vocab: int, suppress: Tensor | None, seen: Tensor | None, factor: float
) -> Penalties:
    if suppress is None and seen is None and type(factor) is float and factor == 1:
        return _NONE
    if not isinstance(factor, numbers.Real) or not 0 < factor < math.inf:
        raise ValueError(f"repetition_penalty must be one positive, finite number, not {factor}")
    if factor != 1 and seen is None:
        raise ValueError("repetition_penalty needs `seen`, which marks the ids that each row has used")
    whole = (*hidden.shape[:-1], vocab)
    for name, mask, shapes in (("suppress", suppress, [(vocab,), whole]), ("seen", seen, [whole])):
        if mask is not None:
            check_tensor(name, mask, hidden.device)
            if mask.dtype != torch.bool or mask.shape not in shapes:
                wanted = " or ".join(map(str, shapes))
                raise ValueError(
                    f"{name} must be a bool mask of {wanted}, not {mask.dtype} of {tuple(mask.shape)}"
                )
    return Penalties(
        None if suppress is None else suppress.flatten(0, max(0, suppress.ndim - 2)).contiguous(),
        None if seen is None or factor == 1 else seen.reshape(-1, vocab).contiguous(),
        float(factor),
    )
