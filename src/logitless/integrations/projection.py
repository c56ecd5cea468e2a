"""The head's product, put off until someone needs it."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from logitless.integrations.operands import Operands
from logitless.integrations.report import Report

# Loops often read the logits just after the optimizer's step. If unread logits of a trainable head are
# still referenced then, the head is copied. The next forward pass drops the copy before activations grow.
_awaiting_step: "WeakSet[Projection]" = WeakSet()
_holding_copy: "WeakSet[Projection]" = WeakSet()


class Projection:
    """The inputs of one call of a linear head, and the means to tell that they have changed since."""

    def __init__(self, operands: Operands, report: Report) -> None:
        hidden, weight, bias = operands[:3]
        self.dtype = operands.dtype
        self.hidden = hidden.detach()
        self.in_forward = True
        self.needed_for: str | None = None
        self._report = report
        parameters = [weight] if bias is None else [weight, bias]
        self._head = [parameter.detach() for parameter in parameters]
        # Made for this call alone, so nothing can change them.
        self._low_rank = [tensor.detach() for tensor in operands.low_rank or ()]
        self._head_copy: list[Tensor] | None = None
        self._versions = _versions([self.hidden, *self._head])
        # Fused optimizers and writes through `.data` leave version counters alone, but not the values.
        self._samples = [_sample(tensor).clone() for tensor in (self.hidden, *self._head)]
        if any(parameter.requires_grad and parameter.is_leaf for parameter in parameters):
            _watch_optimizers()
            _awaiting_step.add(self)

    def compute(self, needed_for: str) -> Tensor:
        """The logits as the head would have returned them, without a graph."""
        inputs = [self.hidden, *(self._head_copy or self._head)]
        if not self.in_forward and not self._unchanged(inputs):
            raise RuntimeError(
                "logitless builds `outputs.logits` when they are first read, but the head or its input has "
                "changed since the forward pass that they belong to. To keep logits for later, read them "
                "at once, for example with `logits = outputs.logits.detach()`."
            )
        self.needed_for = self.needed_for or needed_for
        self._report.logits_built += 1
        with torch.autocast(self.hidden.device.type, enabled=False):
            logits = F.linear(*(tensor.to(self.dtype) for tensor in inputs)).contiguous()
            if self._low_rank:
                features, up = self._low_rank
                logits += F.linear(features, up.to(features.dtype))
        return logits

    def _unchanged(self, inputs: list[Tensor]) -> bool:
        watched = [self.hidden] if self._head_copy else inputs
        return self._versions[: len(watched)] == _versions(watched) and all(
            torch.allclose(then.to(now.dtype), _sample(now), rtol=0, atol=0, equal_nan=True)
            for then, now in zip(self._samples, inputs, strict=True)
        )

    def _copy_head(self, copies: dict[object, list[Tensor]]) -> None:
        """Micro-batches of one step share their copy through `copies`."""
        if self.needed_for or self._versions[1:] != _versions(self._head):
            return
        key = self._head[0].data_ptr(), self.dtype
        if key not in copies:
            copies[key] = [tensor.to(self.dtype, copy=True) for tensor in self._head]
        self._head_copy = copies[key]
        _holding_copy.add(self)


def drop_head_copies() -> None:
    for projection in _drain(_holding_copy):
        projection._head_copy = None


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(*_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    copies: dict[object, list[Tensor]] = {}
    for projection in _drain(_awaiting_step):
        projection._copy_head(copies)


def _drain(projections: "WeakSet[Projection]") -> Iterator[Projection]:
    with suppress(KeyError):  # members may be collected at any moment, so the length is no guide
        while True:
            yield projections.pop()


def _versions(tensors: list[Tensor]) -> list[int | None]:
    return [None if tensor.is_inference() else tensor._version for tensor in tensors]


def _sample(tensor: Tensor) -> Tensor:
    return tensor[..., 0] if tensor.ndim > 1 else tensor
