"""Reasons to leave a model's loss alone that can be seen without running it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def loss_obstacle(model: Any) -> str | None:
    """Why this transformers model must run its stock loss as it is now, or None. Asked on every call."""
    head = model.get_output_embeddings()
    if head is None:
        return "the model has no language-model head"
    if model.loss_function is not ForCausalLMLoss:
        return f"the model has its own loss_function ({_name(model.loss_function)})"
    if sharding := sharding_scheme(head):
        return f"the head is sharded ({sharding})"
    if hasattr(head, "_hf_hook"):
        return "accelerate offloads or dispatches the head (device_map)"
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return f"the head is a {_name(head)}, not a plain torch.nn.Linear"
    if "forward" in vars(head):
        return "the head's forward has been replaced"
    if head._forward_hooks or head._backward_hooks or head._backward_pre_hooks:
        return "the head has hooks on its output or gradient, which need real logits"
    if "weight" not in head._parameters:
        return "the head's weight is computed (parametrized or pruned)"
    if type(head.weight) not in (Tensor, nn.Parameter):
        return f"the head's weight is a {_name(head.weight)}, not a plain tensor"
    if head.weight.is_meta:
        return "the head's weight is on the meta device"
    if head.weight.dtype not in _DTYPES:
        return f"the head's weight is {head.weight.dtype}, not bfloat16, float16 or float32"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is running"
    return None


def sharding_scheme(module: nn.Module) -> str | None:
    """What spreads this module's own parameters over ranks, if anything does."""
    if getattr(module, "_is_fsdp_managed_module", False):
        return "FSDP"
    for parameter in module._parameters.values():
        if hasattr(parameter, "ds_id"):
            return "DeepSpeed ZeRO-3"
        if hasattr(parameter, "device_mesh"):
            return "DTensor"
    return None


def _name(thing: object) -> str:
    named: Any = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"
