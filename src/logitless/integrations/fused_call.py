"""One forward pass of a transformers model, with its head and its loss function taken over."""

from contextvars import ContextVar
from threading import Lock
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from logitless.integrations.adapters import head_layers, linear_parts, operands_of
from logitless.integrations.lazy_logits import LazyLogits, lazy_linear
from logitless.integrations.obstacles import loss_obstacle, weight_obstacle
from logitless.integrations.projection import Projection
from logitless.integrations.report import Report
from logitless.integrations.sharding import FSDP2, sharding_scheme, through_head_output, with_own_head
from logitless.integrations.tail import Tail
from logitless.integrations.targets import Targets
from logitless.loss.record import record_engines

_current: ContextVar["FusedCall | None"] = ContextVar("fused_call", default=None)
_installing = Lock()


class FusedCall:
    """Between `start` and `stop`, the head returns lazy logits and the loss function recognises them.

    The head computes the loss at once, for the targets given to the model and the `expected` tail. The
    loss function then sees what the model really did to both, and computes it again if that differs.

    Attributes:
        tail: What followed the head, if the loss was fused.
        expected: After the call, what the next one should expect. None has the head compute nothing.
        obstacle: Why the stock loss ran, if it did.
    """

    def __init__(self, model: Any, targets: Targets, expected: Tail | None, report: Report) -> None:
        self.model, self.targets, self.expected, self.report = model, targets, expected, report
        self.tail: Tail | None = None
        self.obstacle: str | None = None
        self.engine: str | None = None
        self.head: Any = None
        self.projection: Projection | None = None
        self._operands: Any = None
        self._head_obstacle: str | None = None
        self._sharded_output: Tensor | None = None
        self._early_loss: Tensor | None = None

    def start(self) -> None:
        with _installing:
            if vars(self.model).get("_loss_function") is _loss_function:
                self.obstacle = "another call of the model was running"
            else:
                self.obstacle = loss_obstacle(self.model)
            if self.obstacle:
                return
            self.head = head_layers(self.model)[-1]
            self._had_loss_function = "_loss_function" in vars(self.model)
            vars(self.head)["forward"] = MethodType(_head_forward, self.head)
            vars(self.model)["_loss_function"] = _loss_function
        self._token = _current.set(self)
        self.obstacle = "the model does not compute its loss with loss_function"

    def stop(self) -> None:
        if self.head is None:
            return
        _current.reset(self._token)
        with _installing:
            del vars(self.head)["forward"], vars(self.model)["_loss_function"]
            if self._had_loss_function:
                self.model.loss_function = ForCausalLMLoss
        if self.projection is not None:
            self.projection.in_forward = False

    def project(self, hidden: Tensor, has_options: bool) -> Tensor | None:
        """Lazy logits, or None where only the head's own forward is right."""
        parts = linear_parts(self.head)
        if has_options:
            self._head_obstacle = "the head is given more than hidden states (PEFT's adapter_names)"
        else:
            self._head_obstacle = next(filter(None, (weight_obstacle(part.weight) for part in parts)), None)
        if self._head_obstacle:
            return None
        operands = operands_of(self.head, hidden)
        sharded = any(sharding_scheme(part) == FSDP2 for part in parts)
        self._operands = operands = with_own_head(operands) if sharded else operands
        self.projection = Projection(operands, self.report)
        if self.expected and self.expected.head_rows == len(operands.weight) and self.targets.fit(hidden):
            self._early_loss = self.compute_loss(self.targets, self.expected)
        logits = lazy_linear(operands, self.projection)
        self._sharded_output = logits if sharded else None
        return logits

    def loss_of(self, logits: Tensor, targets: Targets, vocab_size: int) -> Tensor | None:
        """The fused loss, or None where only the stock loss is right."""
        loss, self._early_loss = self._early_loss, None
        expected, self.expected = self.expected, None
        if self.projection is None:
            self.obstacle = self._head_obstacle or "the loss does not come from the model's head"
        elif self.projection.needed_for:
            self.obstacle = f"the model applies `{self.projection.needed_for}` to its logits before the loss"
        elif not isinstance(logits, LazyLogits) or logits.recipe.projection is not self.projection:
            self.obstacle = "the loss does not come from the model's head"
        elif not targets.fit(logits) or vocab_size != logits.shape[-1]:
            self.obstacle = "the labels or the vocabulary size do not match the logits"
        else:
            self.obstacle, self.tail = None, logits.recipe.tail
            if targets.same_as(self.targets):
                self.expected = self.tail
            if loss is None or self.expected != expected:
                loss = self.compute_loss(targets, self.tail)
            return loss if self._sharded_output is None else through_head_output(loss, self._sharded_output)
        return None

    def compute_loss(self, targets: Targets, tail: Tail) -> Tensor:
        with record_engines() as engines:
            loss = targets.loss(self._operands, tail)
        self.engine = engines[-1] if engines else None  # none runs if every label is ignored
        return loss


# These two are the same functions on every call, so that torch.compile's guards on them keep holding.


@torch.compiler.disable
def _head_forward(head: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    call, logits = _current.get(), None
    if call is not None and call.head is head and call.projection is None and type(input) is Tensor:
        logits = call.project(input, has_options=bool(args or kwargs))
    return type(head).forward(head, input, *args, **kwargs) if logits is None else logits


@torch.compiler.disable
def _loss_function(
    logits: Tensor, labels: Tensor | None, vocab_size: int, *args: Any, **kwargs: Any
) -> Tensor:
    if (call := _current.get()) is not None:
        loss = call.loss_of(logits, Targets.from_arguments(labels, vocab_size, *args, **kwargs), vocab_size)
        if loss is not None:
            return loss
    return ForCausalLMLoss(logits, labels, vocab_size, *args, **kwargs)
