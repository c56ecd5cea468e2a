"""A few tokens through the model, to learn its layout and to see that our cache gives its own results."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from logitless.integrations.adapters import head_layers
from logitless.integrations.decoding.body import ModuleBody
from logitless.integrations.decoding.layout import Layout, autocasting, cache_argument
from logitless.integrations.decoding.twin import twin_of
from logitless.integrations.lazy_logits import LazyLogits, lazy_linear
from logitless.integrations.operands import Operands
from logitless.integrations.projection import Projection
from logitless.integrations.report import Report

_TOKENS = [[5, 6, 7, 8, 9, 10], [11, 12, 13, 14, 15, 16]]
_CACHED, _ROWS = [4, 2], 2


class Unservable(Exception):
    """The model or the call is not one that we decode. The message says why."""


def learn_layout(model: Any, autocast: torch.dtype | None = None) -> Layout:
    device = model.device
    generators = [] if device.type == "cpu" else [device]
    training = any(module.training for module in model.modules())  # else other threads may be drawing
    try:
        with torch.random.fork_rng(generators, enabled=training, device_type=device.type):
            before = _random_states(device)
            tokens = torch.tensor(_TOKENS, device=device) % len(head_layers(model)[-1].weight)
            with autocasting(device, autocast):
                layout, expected = _observe(model, tokens)
            layout = layout._replace(autocast=autocast)
            if training and not all(map(torch.equal, before, _random_states(device))):
                raise Unservable("the model is in training mode, and draws random numbers (dropout)")
            exact = autocast is None and layout.keys[0].dtype is torch.float32
            _compare(ModuleBody(model, layout).sized(len(tokens), 16), tokens, expected, exact)
    except (Unservable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise Unservable(
            f"a trial on a static cache failed ({type(error).__name__}: {first_line})"
        ) from error
    return layout


def _random_states(device: torch.device) -> list[Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def _observe(model: Any, tokens: Tensor) -> tuple[Layout, Tensor]:
    twins = twin_of(model)
    twin, head = twins[model], twins[head_layers(model)[-1]]
    # Not the head itself, which would be in a cycle with `project`.
    weight, bias = head.weight.detach(), None if head.bias is None else head.bias.detach()

    def project(hidden: Tensor) -> Tensor:
        operands = Operands(hidden, weight, bias)
        return lazy_linear(operands, Projection(operands, Report("")))

    vars(head)["forward"] = project
    cache = DynamicCache(config=twin.config.get_text_config(decoder=True))
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    inputs = {"input_ids": tokens, "position_ids": positions, cache_argument(model): cache}
    logits = twin.forward(**inputs, use_cache=True, return_dict=True).logits
    if not isinstance(logits, LazyLogits) or logits.recipe.projection.needed_for:
        raise Unservable("the model does more to its logits than scale, cap and trim them")
    if not all(layer.is_initialized for layer in cache.layers):
        raise Unservable(
            "not every layer fills the cache (gradient checkpointing in training mode does that)"
        )
    keys, values = (
        [x.new_empty(0, x.shape[1], 0, x.shape[3]) for x in (getattr(layer, name) for layer in cache.layers)]
        for name in ("keys", "values")
    )
    return Layout(logits.recipe.tail, keys, values), logits.recipe.projection.hidden


def _compare(body: ModuleBody, tokens: Tensor, expected: Tensor, exact: bool) -> None:
    lengths = torch.tensor(_CACHED, device=tokens.device)
    positions = lengths[:, None] + torch.arange(_ROWS, device=tokens.device)
    cached = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
    body.prefill(tokens.where(cached, 3), lengths)
    actual = body.extend(tokens.gather(1, positions), lengths).hidden.float()
    expected = expected.take_along_dim(positions[..., None], 1).float()
    # The best row of each sequence, as rounding may send a token to another expert.
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).amin(1).max()
    if error > (1e-2 if exact else 0.15):
        raise Unservable("a trial on a static cache gave other hidden states than the model's own")
