"""PEFT on the head itself: LoRA and `modules_to_save`. PEFT is never imported from here."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from logitless.integrations.operands import Operands


def head_layers(model: Any) -> list[Any]:
    """The modules that a call of the model's head passes through now, down to the one that multiplies."""
    layers = [model.get_output_embeddings()]
    while (inner := _delegate(layers[-1])) is not None:
        layers.append(inner)
    return layers


def is_lora(layer: Any) -> bool:
    lora = sys.modules.get("peft.tuners.lora.layer")
    return lora is not None and getattr(type(layer), "forward", None) is lora.Linear.forward


def lora_obstacle(layer: Any) -> str | None:
    for name in _active_adapters(layer):
        if variant := layer.lora_variant.get(name):
            return f"the head's adapter is a variant of LoRA ({type(variant).__name__})"
    return None


def linear_parts(layer: Any) -> list[Any]:
    """The linear modules whose weights `operands_of` reads without calling them."""
    if not is_lora(layer):
        return [layer]
    return [layer.base_layer, *(layer.lora_B[name] for name in _active_adapters(layer))]


def operands_of(layer: Any, hidden: Tensor) -> Operands:
    """What `layer(hidden)` multiplies. Dropout draws what it would draw there."""
    if not is_lora(layer):
        return Operands(hidden, layer.weight, layer.bias)
    features, ups = [], []
    for name in _active_adapters(layer):
        down, up, scaling = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
        reduced = down(layer.lora_dropout[name](layer._cast_input_dtype(hidden, down.weight.dtype)))
        features.append(reduced * scaling)
        ups.append(up.weight)
        if up.bias is not None:  # one more feature, a constant
            features.append(torch.full_like(reduced[..., :1], scaling))
            ups.append(up.bias[:, None])
    base = layer.base_layer
    # `cat` copies even one tensor, so lazy logits outlive a step of the optimizer.
    return Operands(hidden, base.weight, base.bias, torch.cat(features, -1), torch.cat(ups, -1))


def _active_adapters(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _delegate(layer: Any) -> nn.Module | None:
    """The module that a PEFT wrapper only calls, as it is set now."""
    if is_lora(layer):
        return None if _active_adapters(layer) else layer.base_layer
    wrappers = sys.modules.get("peft.utils.other")
    if wrappers is None or not isinstance(layer, wrappers.ModulesToSaveWrapper):
        return None
    names = layer.active_adapters
    if layer.disable_adapters or not names or any(name not in layer.modules_to_save for name in names):
        return layer.original_module
    return layer.modules_to_save[names[0]]
