"""The gate in front of the fused drafter."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.decode.stack.packed import pack_matrix
from logitless.decode.stack.tiles import takes_heads
from logitless.dflash.config import DrafterConfig
from logitless.dflash.context import Context, PortableContext
from logitless.dflash.drafter import Drafter
from logitless.kernels.support import unsupported
from logitless.verify.rule import compare
from logitless.verify.selftest import Check, Results, first_use, rehearsed

_VOCAB, _CONTEXT, _FEW_ROWS = 64, 80, 15


class Variant(NamedTuple):
    """A drafter's first layer, which needs the same builds of the kernels as the whole."""

    device: torch.device
    config: DrafterConfig
    bits: tuple[tuple[str, int], ...] = ()  # of the packed projections, by name


def obstacle(drafter: Drafter) -> str | None:
    """Why this drafter does not run on the fused layers, or None if it does."""
    config = drafter.config
    if reason := unsupported(drafter.device, drafter.dtype):
        return reason
    if not takes_heads(config.head_dim):
        return f"its heads are {config.head_dim} wide"
    if not all(tensor.is_contiguous() for tensor in (*drafter.parameters(), *drafter.buffers())):
        return "a weight is not contiguous"
    shallow = dataclasses.replace(
        config,
        num_hidden_layers=1,
        layer_types=config.layer_types and config.layer_types[:1],
        vocab_size=_VOCAB,
        mask_token_id=0,
        selector_top_k=config.selector_top_k and 1,
    )
    bits = tuple((name, projection.bits) for name, projection in drafter.projections() if projection.bits)
    return first_use(self_test, "drafter", Variant(drafter.device, shallow, bits), drafter.device)


@torch.no_grad()
def self_test(path: str, variant: Variant) -> Results:
    from logitless.dflash.fused import FusedContext

    device, config, bits = variant
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
    with torch.device("meta"):
        drafter = Drafter(config).bfloat16()
    drafter.to_empty(device=device).requires_grad_(False)
    for name, parameter in drafter.named_parameters():
        parameter.normal_(
            float("norm" in name), 0.5 if "base" in name else parameter.shape[-1] ** -0.5, generator=generator
        )
    for name, projection in drafter.projections():
        if name in dict(bits):
            projection.hold(pack_matrix(projection.weight, dict(bits)[name]))
    embedding = normal(_VOCAB, config.hidden_size)
    taps = normal(1, _CONTEXT, len(config.target_layer_ids) * config.hidden_size)
    start = torch.zeros(1, dtype=torch.int64, device=device)

    def drafted(context: Context) -> dict[str, Tensor]:
        context.add(taps[:, :-_FEW_ROWS], start)
        context.add(taps[:, -_FEW_ROWS:], start + _CONTEXT - _FEW_ROWS)
        rows = context.block(start + 1, start + _CONTEXT - 3)
        return {"block": rows.cpu(), "keys": context.keys[0].cpu(), "values": context.values[0].cpu()}

    result = rehearsed(lambda: drafted(FusedContext(drafter, embedding, 1, _CONTEXT)), device)
    stock, truth = (
        drafted(PortableContext(drafter.converted(device, dtype), embedding, 1, _CONTEXT))
        for dtype in (torch.bfloat16, torch.float32)
    )
    return {name: compare(result[name], stock[name], truth[name]) for name in truth}


def checks(device: torch.device) -> Iterator[Check]:
    first = DrafterConfig(
        hidden_size=96,
        intermediate_size=160,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        vocab_size=_VOCAB,
        num_target_layers=4,
        target_layer_ids=(0, 2),
        mask_token_id=0,
        rope_theta=1e4,
    )
    second = dataclasses.replace(
        first, conv_kernel_size=2, conv_group_size=16, selector_rank=16, selector_top_k=1
    )
    for options, config in (("-", first), ("convolutions", second)):
        yield (
            "drafter",
            "triton",
            torch.bfloat16,
            options,
            partial(self_test, "drafter", Variant(device, config)),
        )
