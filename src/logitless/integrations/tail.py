"""What a model does to its logits between the head and the loss."""

import math
from typing import Any, NamedTuple, Self

import torch

aten = torch.ops.aten


class Tail(NamedTuple):
    """`outer * tanh(inner * logits[..., :width])`; without an `inner`, `outer * logits[..., :width]`."""

    head_rows: int
    width: int
    inner: float | None = None
    outer: float = 1.0

    @property
    def logit_scale(self) -> float:
        return self.outer if self.inner is None else self.inner * self.outer

    @property
    def softcap(self) -> float | None:
        return None if self.inner is None else self.outer

    def then(self, op: Any, operands: tuple[Any, ...], ndim: int) -> Self | None:
        """This tail followed by `op(logits, *operands)`, or None if the loss cannot express that."""
        if op in (aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar):
            (number,) = operands
            if isinstance(number, int | float) and 0 < number < math.inf:
                divides = op.overloadpacket is aten.div
                return self._replace(outer=self.outer / number if divides else self.outer * number)
        elif op is aten.tanh.default and self.inner is None:
            return self._replace(inner=self.outer, outer=1.0)
        elif op is aten.slice.Tensor and len(operands) == 3:
            dim, start, stop = operands
            if dim % ndim == ndim - 1 and not start:
                return self._replace(width=len(range(self.width)[:stop]))
        return None

    def __str__(self) -> str:
        parts = [f"vocabulary {self.width:,}"]
        if not math.isclose(self.logit_scale, 1):
            parts.append(f"scale {self.logit_scale:g}")
        if self.softcap is not None:
            parts.append(f"soft cap {self.softcap:g}")
        return ", ".join(parts)
