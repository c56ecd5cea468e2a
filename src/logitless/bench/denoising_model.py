"""A DiffusionGemma with almost no layers, to time `generate` on without a download."""

import copy
from collections.abc import Container
from functools import partial
from typing import Any

import torch

from logitless.bench.denoising import Row, measure
from logitless.bench.heads import Sample
from logitless.integrations import patch

CANVAS = 256
_STEPS = 16
_TEXT = {
    "intermediate_size": 64,
    "moe_intermediate_size": 16,
    "num_experts": 4,
    "top_k_experts": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_global_key_value_heads": 1,
    "head_dim": 16,
    "global_head_dim": 16,
    "sliding_window": 16,
    "use_bidirectional_attention": "vision",
}
_VISION = {
    "model_type": "gemma4_vision",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


def thin_model(dim: int, vocab: int, canvas: int, dtype: torch.dtype, layers: int = 1) -> Any:
    """Random weights, and one or two narrow layers."""
    from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

    kinds = ["sliding_attention", "full_attention"][-layers:]
    text = _TEXT | {
        "hidden_size": dim,
        "vocab_size": vocab,
        "num_hidden_layers": layers,
        "layer_types": kinds,
    }
    images = {f"{name}_token_id": vocab - 1 - i for i, name in enumerate(("image", "boi", "eoi"))}
    config = DiffusionGemmaConfig(
        text_config=text, vision_config=dict(_VISION), canvas_length=canvas, **images
    )
    return DiffusionGemmaForBlockDiffusion._from_config(config, dtype=dtype).eval().requires_grad_(False)


def from_generate(head: Sample, peers: Container[str], seconds: float) -> list[Row]:
    """A step's share of a call, with its prompt and packing. The head gets the sample's states every time."""
    (vocab, dim), device = head.weight.shape, head.weight.device
    canvas = min(CANVAS, len(head.hidden))
    if len(head.hidden) % canvas or dim % 8 or head.bias is not None:
        raise ValueError(f"generate needs canvases of {CANVAS} tokens, a width divisible by 8 and no bias")
    states = head.hidden.view(-1, canvas, dim)
    with device:
        model = thin_model(dim, vocab, canvas, head.weight.dtype)
    model.lm_head.weight.copy_(head.weight)
    model.model.decoder.norm.register_forward_hook(lambda _, __, output: states + 0 * output)
    prompt = torch.zeros(len(states), 8, dtype=torch.int64, device=device)

    def call(bitwise: bool | None, **options: str) -> Any:
        own = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        if bitwise is not None:
            patch(own, bitwise=bitwise)
        never_stable = {"max_denoising_steps": _STEPS, "stability_threshold": _STEPS}
        return partial(own.generate, prompt, max_new_tokens=canvas, **never_stable, **options)

    runs = {"patched": call(False), "patched, bitwise": call(True)}
    if "transformers" in peers:
        runs["transformers"] = call(None)
    if "compile" in peers:
        static = {"cache_implementation": "static"}
        runs |= {"patched, compiled": call(False, **static), "transformers, compiled": call(None, **static)}
    return [row._replace(ms=row.ms and row.ms / _STEPS) for row in measure(runs, device, seconds)]
