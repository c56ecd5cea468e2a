"""A patched model's forward: which calls get the fused loss, also while torch.compile traces."""

import inspect
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator

from logitless.integrations.fused_call import FusedCall
from logitless.integrations.model_patch import ATTRIBUTE, stock_forward
from logitless.integrations.projection import drop_head_copies
from logitless.integrations.targets import Targets

_ONE_GRAPH = "fullgraph=True allows no graph break at the head"


@cache
def patched_function(class_forward: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(class_forward)
    names = list(signature.parameters)[1:]
    position = names.index("labels") if "labels" in names else len(names)

    @wraps(class_forward)
    def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if position < len(args) else kwargs.get("labels")
        patch = getattr(model, ATTRIBUTE, None)
        if patch is None:  # a reference to this function has outlived the patch
            return class_forward(model, *args, **kwargs)
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            patch.kept.release()  # training, though perhaps without `train()`
        if labels is None or not patch.fuses_loss or not patch.active or _exporting():
            return stock_forward(model)(*args, **kwargs)
        if kwargs.get("fused_lm_head"):  # patched after TRL: its forward is below ours, and has its own seam
            return stock_forward(model)(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() and _tracing_one_graph():
            patch.report.leave_stock("loss", _ONE_GRAPH)
            return stock_forward(model)(*args, **kwargs)
        return _forward_with_labels(model, stock_forward(model), labels, args, kwargs)

    # accelerate takes its own wrapper off by following `__wrapped__` to the end, so end it here.
    vars(forward).pop("__wrapped__")
    vars(forward)["__signature__"] = signature
    return forward


@torch.compiler.assume_constant_result
def _exporting() -> bool:
    """Traced rather than run, torch 2.11 answers True under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _tracing_one_graph() -> bool:
    """Runs once, while tracing. Lazy logits cannot come out of a compiled graph, so they need a break."""
    one_graph = InstructionTranslator.current_tx().one_graph
    if one_graph:
        warnings.warn(f"logitless keeps the stock loss: {_ONE_GRAPH}", stacklevel=2)
    return one_graph


# torch.compile leaves the bookkeeping alone, and still compiles the model's forward inside it.
@torch.compiler.disable(recursive=False)
def _forward_with_labels(
    model: nn.Module, forward: Callable[..., Any], labels: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    call = _start(model, labels, kwargs)
    try:
        outputs = forward(*args, **kwargs)
    finally:
        _stop(call)
    _count(call)
    return outputs


@torch.compiler.disable
def _start(model: nn.Module, labels: Any, kwargs: dict[str, Any]) -> FusedCall:
    drop_head_copies()
    patch = vars(model)[ATTRIBUTE]
    call = FusedCall(
        model, Targets.from_arguments(**kwargs | {"labels": labels}), patch.expected, patch.report
    )
    call.start()
    return call


_stop = torch.compiler.disable(FusedCall.stop)


@torch.compiler.disable
def _count(call: FusedCall) -> None:
    vars(call.model)[ATTRIBUTE].record(call)
    call.report.count(engine=call.engine, obstacle=call.obstacle)
