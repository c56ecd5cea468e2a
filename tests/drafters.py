"""Tiny drafters and targets."""

import torch
from machine import DEVICE

from logitless.dflash import Drafter, DrafterConfig
from logitless.dflash.target import Target

SECOND = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 4}


def tiny_config(**changes):
    settings = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "vocab_size": 211,
        "num_target_layers": 4,
        "target_layer_ids": (0, 2),
        "mask_token_id": 3,
        "rope_theta": 1e4,
        "block_size": 4,
    }
    return DrafterConfig(**settings | changes)


def random_drafter(seed=0, **changes):
    """Every tensor matters to its output, which is not so for a fresh drafter."""
    drafter, generator = Drafter(tiny_config(**changes)), torch.Generator().manual_seed(seed)
    for name, parameter in drafter.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name or "base_kernel" in name:
            parameter.data += 0.3 * noise
        else:
            parameter.data = noise * (0.5 if "codebook" in name else parameter.shape[-1] ** -0.5)
    return drafter.requires_grad_(False).to(DEVICE)


def random_target(config, seed=1, dtype=torch.float32, bias=False):
    generator = torch.Generator().manual_seed(seed)
    embedding, weight = torch.randn(2, config.vocab_size, config.hidden_size, generator=generator)
    biases = torch.randn(config.vocab_size, generator=generator).to(DEVICE, dtype) if bias else None
    weight = weight * 2 * config.hidden_size**-0.5
    return Target(embedding.to(DEVICE, dtype), weight.to(DEVICE, dtype), biases, config.num_target_layers)


class FixtureModel:
    """The target of `fixtures/dflash`: a formula, so that no weights need be stored."""

    def __init__(self, width=32):
        table = (torch.arange(16.0 * width, dtype=torch.float64).view(16, width) ** 2 + 1).sin().float()
        self.target = Target(table, table, None, 2)

    def taps(self, tokens, layers):
        return self.target.embedding[tokens].cumsum(1)

    def greedy_tokens(self, tokens):
        return (5 * tokens + 3) % 16
