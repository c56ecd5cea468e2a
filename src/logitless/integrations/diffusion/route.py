"""A patched DiffusionGemma's `generate`: which step serves the call."""

import copy
import inspect
from typing import Any

from logitless.integrations.diffusion.bitwise import Bitwise
from logitless.integrations.diffusion.obstacles import fusing_obstacle, generate_obstacle
from logitless.integrations.diffusion.stand_in import StandIn
from logitless.integrations.diffusion.steps import FromLogits, Fused
from logitless.integrations.installation import generate_replaced
from logitless.integrations.report import Report

_FUSED = "fused step"


def examine(model: Any, report: Report, bitwise: bool) -> bool:
    """Fill in `report`, and say whether `generate` is worth routing."""
    report.leave_stock("loss", "DiffusionGemma's forward computes none")
    obstacle = (
        "the model's generate has been replaced" if generate_replaced(model) else generate_obstacle(model)
    )
    if obstacle:
        report.leave_stock("generate", obstacle)
    elif bitwise:
        report.take_over("generate", "stock's denoising step, with each entropy computed once")
    else:
        report.take_over("generate", "the denoising step")
        report.note(_FUSED, fusing_obstacle(model))
    return obstacle is None


def generate(model: Any, bitwise: bool, report: Report, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    stock = type(model).generate
    if obstacle := generate_obstacle(model):
        report.stock_generations[obstacle] += 1
        return stock(model, *args, **kwargs)
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    given = call.arguments
    for name in given.keys() & {"logits_processor", "stopping_criteria"}:
        given[name] = copy.copy(given[name])  # stock appends its own to the caller's list

    step: type[StandIn] = Bitwise
    route = "bitwise"
    if not bitwise:
        reason = _call_obstacle(given) or fusing_obstacle(model)
        report.note(_FUSED, reason)
        step, route = (FromLogits, "from logits") if reason else (Fused, "fused")
    report.generations[route] += 1
    given["self"] = step(model, report)
    return stock(*call.args, **call.kwargs)


def _call_obstacle(given: dict[str, Any]) -> str | None:
    if given.get("logits_processor"):
        return "the last call's logits processors need the logits"
    if getattr(given.get("streamer"), "_takes_logits", False):
        return "the last call's streamer takes the logits"
    return None
