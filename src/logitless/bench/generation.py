"""A model to time `generate` on without a download, and the ways to call it."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logitless.bench.heads import Sample
from logitless.integrations import Report, patch

QWEN3_SMALL = {"dim": 1024, "vocab": 151936, "layers": 28}  # Qwen3-0.6B
OURS = "logitless"
PEERS: dict[str, dict[str, Any]] = {"compiled": {"cache_implementation": "static"}, "eager": {}}
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "top_k": 50, "top_p": 0.95},
}
_EMBEDDING_GAIN = 256  # so that the random layers change an embedding by about 1%


@torch.no_grad()
def model_around(sample: Sample, layers: int, heads: tuple[int, int] | None = None) -> Any:
    """Random Qwen3 layers under the sample's head, with so many query and key `heads`, or Qwen3-0.6B's.

    Each token's embedding is one of the sample's hidden states, large enough to pass the layers almost
    unchanged. So the head sees its own kind of input, with every state scaled to the mean norm.
    """
    from transformers import Qwen3Config

    (vocab, dim), device = sample.weight.shape, sample.weight.device
    query_heads, key_heads = heads or (2 * max(1, dim // 128), max(1, dim // 128))
    config = Qwen3Config(
        vocab_size=vocab,
        hidden_size=dim,
        intermediate_size=3 * dim,
        num_hidden_layers=layers,
        num_attention_heads=query_heads,
        num_key_value_heads=key_heads,
        head_dim=128,
        max_position_embeddings=40960,
    )
    model = _random_model(config, sample.weight.dtype, device)
    sizes = sample.hidden.float().square().mean(1, keepdim=True).sqrt()
    states = (sample.hidden / sizes * _EMBEDDING_GAIN).to(sample.weight.dtype)
    model.get_input_embeddings().weight.copy_(states[torch.arange(vocab, device=device) % len(states)])
    model.model.norm.weight.fill_(sizes.mean())
    model.lm_head.weight.copy_(sample.weight)
    return model


def family_model(family: str, layers: int, dtype: torch.dtype, device: torch.device) -> Any:
    """A transformers model type in its default shape, with so many layers and random weights."""
    from transformers import CONFIG_MAPPING

    if family not in CONFIG_MAPPING:
        raise ValueError(f"transformers has no model type {family!r}")
    return _random_model(CONFIG_MAPPING[family](num_hidden_layers=layers), dtype, device)


def _random_model(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    from transformers import AutoModelForCausalLM

    with device, torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.generation_config.eos_token_id = None  # so that every call makes as many tokens
    return model


def contenders(model: Any, peers: list[str]) -> tuple[dict[str, Callable[..., Tensor]], Report]:
    """Each one's `generate`, over the same weights, and the patch's report."""

    def sibling() -> Any:
        return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})

    ours = sibling()
    report = patch(ours)
    return {OURS: ours.generate} | {
        name: partial(sibling().generate, **PEERS[name]) for name in peers
    }, report


def prompts(model: Any, batch: int, tokens: int) -> dict[str, Tensor]:
    vocab = model.config.get_text_config().vocab_size
    ids = torch.randint(vocab, (batch, tokens), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.to(model.device), "attention_mask": torch.ones_like(ids, device=model.device)}
