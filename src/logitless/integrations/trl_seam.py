"""Where TRL's trainers reach our engines. TRL is never imported from here.

Its trainers give the model a forward of their own, which runs the backbone and then one private autograd
function, going around the head and the loss function. A `Switch` takes that function's place.
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import Context
from functools import cache
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import nn

from logitless.integrations.obstacles import sharding_obstacle, weight_obstacle
from logitless.integrations.report import Report
from logitless.integrations.trl_head import OUTPUTS, Request
from logitless.loss.record import record_engines

PART = "TRL"
_MODULE, _FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"

ReportOf = Callable[[nn.Module], Report | None]


class Switch:
    """Serves the calls of the models for which `report_of` has a report, and passes all others on."""

    def __init__(self, stock: Any, report_of: ReportOf) -> None:
        self.stock, self._report_of = stock, report_of

    @torch.compiler.disable
    def apply(self, *arguments: Any) -> Any:
        model = _calling_model()
        report = None if model is None else self._report_of(model)
        if report is None:
            return self.stock.apply(*arguments)
        request = Request(*arguments)
        obstacle = (
            sharding_obstacle(model.get_output_embeddings())
            or weight_obstacle(request.weight)
            or request.obstacle()
        )
        if obstacle:
            report.leave_stock(PART, obstacle)
            report.count(obstacle=obstacle)
            return self.stock.apply(*arguments)
        with record_engines() as engines:
            results = request.answer()
        report.take_over(PART, "per-token log-probabilities")
        report.count(engine=engines[0] if engines else None)
        return results


def connect(report_of: ReportOf) -> str | None:
    """Put the switch in place if TRL has been imported, or say why that cannot be done."""
    module = sys.modules.get(_MODULE)
    if module is None or isinstance(getattr(module, _FUNCTION, None), Switch):
        return None
    if obstacle := seam_obstacle():
        return obstacle
    setattr(module, _FUNCTION, Switch(getattr(module, _FUNCTION), report_of))
    return None


def seam_obstacle() -> str | None:
    """How the imported TRL differs from the one we know, or None."""
    module = sys.modules.get(_MODULE)
    function = getattr(module, _FUNCTION, None)
    if module is None or isinstance(function, Switch):
        return None
    change = _change(function, getattr(module, "add_fused_lm_head", None))
    return change and f"the fused head of TRL {sys.modules['trl'].__version__} {change}"


@cache
def _change(function: Any, add_fused_lm_head: Any) -> str | None:
    if function is None or add_fused_lm_head is None or not _calls_it_from_a_method(add_fused_lm_head):
        return f"does not go through {_FUNCTION}"
    if tuple(inspect.signature(function.forward).parameters)[1:] != Request._fields:
        return "takes other arguments than we know"
    # An empty context keeps this call out of what `record_engines` collects.
    return None if Context().run(_agrees, function) else "gives other results than we know"


def _calls_it_from_a_method(add_fused_lm_head: Any) -> bool:
    return any(
        isinstance(code, CodeType) and _FUNCTION in code.co_names and code.co_varnames[:1] == ("self",)
        for code in inspect.unwrap(add_fused_lm_head).__code__.co_consts
    )


def _agrees(function: Any) -> bool:
    """Compare the two on a toy head, so that a result whose meaning has changed is noticed too."""
    values = torch.arange(44, dtype=torch.float32, device="cpu").square().sin()
    hidden, weight, bias = values[:12].view(4, 3), values[12:36].view(8, 3), values[36:]
    targets = torch.arange(4, device="cpu")
    capped = tuple(name for name in OUTPUTS if name != "mean_logits")
    for cap, outputs in ((None, OUTPUTS), (2.0, capped)):
        request = Request(hidden, weight, bias, targets, 0.7, 4, cap, 1.5, outputs, None, None, 7)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            ours = request.answer()
            try:
                torch.testing.assert_close(ours, function.apply(*request), rtol=0, atol=0.05)
            except Exception:  # whatever it raises, it is not the function that we know
                return False
    return True


def _calling_model() -> Any:
    """The model whose forward called the switch.

    The arguments cannot tell: under FSDP2 the weight is a gathered copy, and two models may share a head.
    """
    module: ModuleType = sys.modules[_MODULE]
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not vars(module):
        frame = frame.f_back
    model = None if frame is None else frame.f_locals.get("self")
    return model if isinstance(model, nn.Module) else None
