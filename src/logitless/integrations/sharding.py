"""Heads whose parameters are spread over ranks: telling the schemes apart, and working with FSDP2."""

from typing import Any

import torch
from torch import Tensor, nn

from logitless.integrations.operands import Operands

FSDP2 = "FSDP2"


def sharding_scheme(module: nn.Module) -> str | None:
    """What spreads this module's own parameters over ranks, if anything does."""
    if hasattr(module, "_fsdp_wrapped_module"):
        return "FSDP1"
    if getattr(module, "_is_fsdp_managed_module", False):
        # Both versions set that mark. Only FSDP1 makes weights that are views of one flat parameter.
        weight = getattr(module, "weight", None)
        flat = isinstance(weight, Tensor) and (
            not isinstance(weight, nn.Parameter) or hasattr(weight, "_fsdp_flattened")
        )
        return "FSDP1" if flat else FSDP2
    for parameter in module._parameters.values():
        if hasattr(parameter, "ds_id"):
            return "DeepSpeed ZeRO-3"
        if hasattr(parameter, "device_mesh"):
            return "DTensor"
    return None


def is_fsdp_hook(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp.")


def with_own_head(operands: Operands) -> Operands:
    """Copy the gathered head, whose memory FSDP2 may free as soon as the head returns.

    Gathering it again on demand would hang whenever only some ranks read their logits.
    """
    bias = None if operands.bias is None else operands.bias.clone()
    return operands._replace(weight=operands.weight.to(operands.dtype, copy=True), bias=bias)


class _ThroughHeadOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, head_output: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


def through_head_output(loss: Tensor, head_output: Tensor) -> Tensor:
    """`loss`, with a backward pass that runs the hooks on `head_output` and sends it no gradient.

    FSDP2 starts a unit's backward pass from a hook on the unit's output, which the fused loss goes around.
    """
    return _ThroughHeadOutput.apply(loss, head_output)
