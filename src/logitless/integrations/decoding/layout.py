"""What a model's cache and head look like."""

import inspect
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitless.integrations.adapters import head_layers
from logitless.integrations.tail import Tail

_WINDOWS = {
    "full_attention": None,
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
}
_MIXED_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Layout(NamedTuple):
    tail: Tail
    keys: list[Tensor]  # for each layer, an empty `[0, heads, 0, width]` example
    values: list[Tensor]
    autocast: torch.dtype | None = None  # that the layers run under

    def cache_bytes(self, slots: int) -> int:
        return slots * sum(x.shape[1] * x.shape[3] * x.itemsize for x in (*self.keys, *self.values))


def autocast_dtype(model: Any) -> torch.dtype | None:
    """What the caller, or accelerate's wrapper, would cast a call's products to, unless the head has it."""
    device, dtype = model.device.type, None
    accelerate = sys.modules.get("accelerate.state")
    if "_original_forward" in vars(model) and accelerate and accelerate.is_initialized():
        dtype = _MIXED_PRECISIONS.get(accelerate.AcceleratorState().mixed_precision)
    elif torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    return None if all(weight.dtype is dtype for weight in head_layers(model)[-1].parameters()) else dtype


def autocasting(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Without its cache of cast weights, which a graph would go on reading."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def cache_argument(model: nn.Module) -> str:
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def layer_kinds(model: Any) -> set[str]:
    """As transformers' own caches read them from the config."""
    config = model.config.get_text_config(decoder=True)
    if kinds := getattr(config, "layer_types", None):
        return set(kinds)
    limited = (kind for kind, key in _WINDOWS.items() if key and getattr(config, key, None))
    return {next(limited, "full_attention")}


def unknown_kinds(model: Any) -> list[str]:
    return sorted(layer_kinds(model) - _WINDOWS.keys())


def windows_of(model: Any) -> dict[str, int | None]:
    config = model.config.get_text_config(decoder=True)
    return {kind: getattr(config, key) if (key := _WINDOWS[kind]) else None for kind in layer_kinds(model)}


def learned_positions(model: Any) -> int | None:
    """How many positions the model has, if it looks them up in a table."""
    config = model.config.get_text_config(decoder=True)
    rotary = getattr(config, "rope_parameters", None)
    return None if rotary else getattr(config, "max_position_embeddings", None)


def fixed_rotary_span(model: nn.Module) -> int | None:
    """The longest text before a rotary embedding changes its frequencies, if one ever does."""
    spans = []
    for module in changing_rotaries(model):
        if module.rope_type == "longrope":
            spans.append(module.config.rope_parameters["original_max_position_embeddings"])
        else:
            spans.append(module.original_max_seq_len if isinstance(module.rope_type, str) else 0)
    return min(spans, default=None)


def changing_rotaries(model: nn.Module) -> list[Any]:
    def changes(module: nn.Module) -> bool:
        kinds = str(vars(module).get("rope_type"))  # one name, or one for each layer type
        return "dynamic" in kinds or "longrope" in kinds

    return list(filter(changes, model.modules()))


def decoder_layers(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config(decoder=True).num_hidden_layers
    lists = (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    return next(layers for layers in lists if len(layers) == count)
