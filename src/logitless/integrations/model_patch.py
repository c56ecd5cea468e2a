"""The state that a patched model carries."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from logitless.integrations.decoding.kept import Kept
from logitless.integrations.fused_call import FusedCall
from logitless.integrations.report import Report
from logitless.integrations.tail import Tail

ATTRIBUTE = "_logitless"


@dataclass
class ModelPatch:
    """Lives on the model and holds no reference to it, so copies and pickles get their own."""

    report: Report
    bitwise: bool = False
    active: bool = True
    fuses_loss: bool = False
    routes_generate: bool = False
    denoises: bool = False
    kept: Kept = field(default_factory=Kept)
    expected: Tail | None = None
    replaced_forward: Callable[..., Any] | None = None
    """The instance's own forward before the patch, such as accelerate's autocast wrapper."""

    def record(self, call: FusedCall) -> None:
        """Keep what a trial or a real call showed about the model."""
        self.expected = call.expected
        if call.obstacle:
            self.report.leave_stock("loss", call.obstacle)
        else:
            self.report.take_over("loss", f"cross-entropy, {call.tail}")


def patch_of(model: nn.Module) -> ModelPatch | None:
    patch = installed(model)
    return patch if patch is not None and patch.active else None


def fusing_report(model: nn.Module) -> Report | None:
    patch = patch_of(model)
    return patch.report if patch is not None and patch.fuses_loss else None


def stock_forward(model: nn.Module) -> Callable[..., Any]:
    """The model's forward as it would be without the patch."""
    patch = getattr(model, ATTRIBUTE, None)
    if patch is None:
        return model.forward
    return partial(type(model).forward, model) if patch.replaced_forward is None else patch.replaced_forward


def installed(model: nn.Module) -> ModelPatch | None:
    """The model's patch, unless someone has put the class's forward back, as accelerate's unwrapping can."""
    forward = getattr(model.forward, "__func__", None)
    restored = forward in (type(model).forward, inspect.unwrap(type(model).forward))
    return None if restored else vars(model).get(ATTRIBUTE)
