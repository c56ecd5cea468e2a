"""Reasons to leave a model's decoding alone that can be seen without running it."""

import inspect
from itertools import chain
from types import MethodType
from typing import Any

from torch import nn
from transformers import GenerationMixin

from logitless.counter.matrix import CounterMatrix
from logitless.integrations.adapters import head_layers, is_lora
from logitless.integrations.decoding.layout import unknown_kinds
from logitless.integrations.model_patch import stock_forward
from logitless.integrations.obstacles import plain_head_obstacle
from logitless.integrations.sharding import sharding_scheme

# Their own `prepare_inputs_for_generation` acts only on images, or past `fixed_rotary_span`.
_PLAIN_ON_TEXT = {"gemma3", "gemma4", "gemma4_unified", "phi3", "phimoe"}
_WRAPPERS = {"accelerate", "liger_kernel", "logitless", "torch", "trl"}


def class_obstacle(model: Any) -> str | None:
    """Why no `generate` call of this class can come to us."""
    if not isinstance(model, GenerationMixin) or model.get_output_embeddings() is None:
        return "the model does not generate text a token at a time"
    if model.config.is_encoder_decoder:
        return "the model is an encoder-decoder"
    return _overridden(model, "generate", "_sample", "_prefill")


def model_obstacle(model: Any) -> str | None:
    """Why this model cannot be decoded by us as it is now."""
    if obstacle := class_obstacle(model) or _cache_obstacle(model):
        return obstacle
    if model.config.model_type not in _PLAIN_ON_TEXT and (
        obstacle := _overridden(model, "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
    ):
        return obstacle
    if not all(_known_wrapper(forward, model) for forward in (model.forward, stock_forward(model))):
        return "the model's forward has been replaced"
    if is_lora(head := head_layers(model)[-1]):
        return "the head has an active LoRA adapter"
    for name, module in model.named_modules():
        if obstacle := _module_obstacle(module, name or "the model", module is model):
            return obstacle
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    if len(devices) > 1:
        return "the model is spread over several devices"
    return plain_head_obstacle(head)


def context_obstacle(model: Any) -> str | None:
    """Why this call cannot, whatever its arguments."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "global module hooks are registered"
    prepare = vars(model).get("prepare_inputs_for_generation")
    if prepare is not None and getattr(prepare, "__self__", None) is not model:
        return "prepare_inputs_for_generation has been replaced (as by PEFT's prompt learning)"
    return None


def _overridden(model: Any, *names: str) -> str | None:
    for name in names:
        if getattr(type(model), name) is not getattr(GenerationMixin, name):
            return f"the model has its own {name}"
    return None


def _cache_obstacle(model: Any) -> str | None:
    if kinds := unknown_kinds(model):
        return f"its cache cannot be static ({', '.join(kinds)} layers)"
    if not model._supports_default_dynamic_cache() or not model._can_compile_fullgraph:
        return "its cache cannot be static"
    if "position_ids" not in inspect.signature(type(model).forward).parameters:
        return "the model takes no position_ids"
    attention = model.config.get_text_config(decoder=True)._attn_implementation or "eager"
    if attention not in ("eager", "sdpa", "flex_attention") and (
        "flash" not in attention or "|" in attention
    ):
        return f"its attention is {attention}, which we cannot give a static cache's masks"
    return None


def _module_obstacle(module: nn.Module, name: str, outermost: bool) -> str | None:
    if scheme := sharding_scheme(module):
        return f"the model is sharded ({scheme})"
    if isinstance(module, CounterMatrix):  # it is bound to its module, and so can have no twin
        return "the model has counter layers"
    if hasattr(module, "_hf_hook"):
        return "accelerate offloads or dispatches the model (device_map)"
    hooks = chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
    if any(not _only_records(hook) for hook in hooks):
        return f"{name} has hooks, which a graph would not call"
    forward = vars(module).get("forward")
    if not outermost and forward is not None and type(forward) is not MethodType:
        return f"the forward of {name} has been replaced"
    return None


def _known_wrapper(forward: Any, model: nn.Module) -> bool:
    """Whether a forward is the class's own, under wrappers that leave its logits alone."""
    while inner := getattr(forward, "func", None) or getattr(forward, "__func__", None):
        forward = inner
    if forward is type(model).forward:
        return True
    origin = getattr(forward, "__globals__", {}).get("__name__") or type(forward).__module__
    wrapped = getattr(forward, "__wrapped__", None)
    return origin.partition(".")[0] in _WRAPPERS and (wrapped is None or _known_wrapper(wrapped, model))


def _only_records(hook: object) -> bool:
    """transformers' own hooks, for `output_hidden_states` and for gradients of frozen embeddings."""
    module, name = getattr(hook, "__module__", None) or "", getattr(hook, "__name__", None)
    return module == "transformers.utils.output_capturing" or (
        module.startswith(("transformers.", "peft.")) and name == "make_inputs_require_grads"
    )
