"""Reasons to leave a DiffusionGemma's generation stock, or to build its logits."""

import inspect
import sys
from typing import Any

from logitless.integrations.model_patch import stock_forward
from logitless.integrations.obstacles import plain_head_obstacle, sharding_obstacle

_MODULE = "transformers.models.diffusion_gemma.modeling_diffusion_gemma"
_SEAMS = ("_denoising_step", "_prepare_sampler", "_prepare_diffusion_stopping_criteria", "_compile_functions")
_CACHE_NAMES = {"past_key_values", "cache"}
_STEP_ARGUMENTS = {
    *("self", "decoder_forward", "current_canvas", "argmax_canvas", "input_ids", "decoder_position_ids"),
    *("self_conditioning_logits", "mask_mapping", "finished_denoising", "cur_step", "sampler"),
    *("logits_processor", "diffusion_stopping_criteria", "model_kwargs"),
}


def is_diffusion_gemma(model: Any) -> bool:
    return _MODULE in sys.modules and isinstance(model, _stock_class())


def generate_obstacle(model: Any) -> str | None:
    """Why this model's `generate` must run stock."""
    stock = _stock_class()
    step = getattr(stock, "_denoising_step", None)
    known = step and set(inspect.signature(step).parameters) - _CACHE_NAMES == _STEP_ARGUMENTS
    if not known or not all(hasattr(stock, name) for name in _SEAMS):
        return "this version of transformers has a denoising step that we do not know"
    if type(model).generate is not stock.generate:
        return "the model has its own generate"
    for name in (*_SEAMS, "_prepare_logits_processor"):
        if getattr(getattr(model, name), "__func__", None) is not getattr(stock, name):
            return f"the model has its own {name}"
    return None


def has_stock_forward(model: Any) -> bool:
    """Whether nothing but our patch lies over transformers' forward."""
    ours = type(model.forward).__module__.startswith("logitless.")
    forward = stock_forward(model) if ours else model.forward
    return getattr(forward, "func", getattr(forward, "__func__", None)) is _stock_class().forward


def fusing_obstacle(model: Any) -> str | None:
    """Why the step needs this model's real logits, whatever the call."""
    head, decoder = model.lm_head, model.model.decoder
    if obstacle := sharding_obstacle(model) or plain_head_obstacle(head):
        return obstacle
    if head._forward_pre_hooks:
        return "the head has hooks on its input"
    if head.weight is not decoder.embed_tokens.weight:
        return "the head is not tied to the decoder's embeddings"
    if not has_stock_forward(model):
        return "the model's forward has been replaced"
    if not (
        _uses(type(model), "final_logit_softcapping", "tanh") and _uses(type(decoder), "softmax", "matmul")
    ):
        return "this version of transformers has a head or self-conditioning that we do not know"
    return None


def _stock_class() -> Any:
    return sys.modules[_MODULE].DiffusionGemmaForBlockDiffusion


def _uses(module_class: Any, *names: str) -> bool:
    return set(names) <= set(inspect.unwrap(module_class.forward).__code__.co_names)
