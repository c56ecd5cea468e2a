"""Reasons to leave a model's loss alone that can be seen without running it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from logitless.head import DTYPES
from logitless.integrations.adapters import head_layers, is_lora, linear_parts, lora_obstacle
from logitless.integrations.sharding import FSDP2, is_fsdp_hook, sharding_scheme


def loss_obstacle(model: Any) -> str | None:
    """Why this transformers model must run its stock loss as it is now, or None. Asked on every call."""
    layers = head_layers(model)
    head = layers[-1]
    if head is None:
        return "the model has no language-model head"
    if model.loss_function is not ForCausalLMLoss:
        return f"the model has its own loss_function ({_name(model.loss_function)})"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is running"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation is on"
    parts = linear_parts(head)
    obstacles = [
        sharding_obstacle(layers[0]),
        *map(_call_obstacle, [*layers, *parts]),
        *map(_linear_obstacle, parts),
    ]
    if is_lora(head):
        obstacles.append(lora_obstacle(head))
        if any(part._forward_pre_hooks for part in parts):
            obstacles.append("a layer inside the LoRA head has hooks, or is an FSDP2 unit of its own")
    return next(filter(None, obstacles), None)


def plain_head_obstacle(head: nn.Module) -> str | None:
    """Why this layer is more than a product with its weight and bias, or None."""
    return _call_obstacle(head) or _linear_obstacle(head)


def sharding_obstacle(head: nn.Module) -> str | None:
    for module in head.modules():
        if (scheme := sharding_scheme(module)) not in (None, FSDP2):
            return f"the head is sharded ({scheme})"
    return None


def weight_obstacle(weight: Tensor) -> str | None:
    """Why our engines cannot multiply by this weight, or None."""
    if type(weight) not in (Tensor, nn.Parameter):
        return f"the head's weight is a {_name(weight)}, not a plain tensor"
    if weight.is_meta:
        return "the head's weight is on the meta device"
    if weight.dtype not in DTYPES:
        return f"the head's weight is {weight.dtype}, not bfloat16, float16 or float32"
    return None


def _call_obstacle(layer: nn.Module) -> str | None:
    if hasattr(layer, "_hf_hook"):
        return "accelerate offloads or dispatches the head (device_map)"
    if "forward" in vars(layer):
        return "the head's forward has been replaced"
    output_hooks = [hook for hook in layer._forward_hooks.values() if not is_fsdp_hook(hook)]
    if output_hooks or layer._backward_hooks or layer._backward_pre_hooks:
        return "the head has hooks on its output or gradient, which need real logits"
    return None


def _linear_obstacle(layer: nn.Module) -> str | None:
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        return f"the head is a {_name(layer)}, not a plain torch.nn.Linear"
    if "weight" not in layer._parameters:
        return "the head's weight is computed (parametrized or pruned)"
    if sharding_scheme(layer) == FSDP2:
        return None  # it shows its whole weight only while the head runs, and is asked then
    return weight_obstacle(layer.weight)


def _name(thing: object) -> str:
    named: Any = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"
