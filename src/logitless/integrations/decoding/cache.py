"""A transformers cache in which every sequence has its own length."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer


class _NoCommonLength:
    """A model that computes with the cache's length, rather than its positions, fails on this."""


class SlotCache(Cache):
    """Writes a pass's keys and values at `positions`, or from slot 0 without them."""

    def __init__(
        self, keys: list[Tensor], values: list[Tensor], positions: Tensor | None = None, span: int = 0
    ) -> None:
        slots = None if positions is None else cache(positions[:, None, :, None].expand)  # by shape
        super().__init__(layers=[_SlotLayer(*pair, slots, span) for pair in zip(keys, values, strict=True)])


class _SlotLayer(DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor, slots: Callable[..., Tensor] | None, span: int) -> None:
        self.keys, self.values, self.is_initialized = keys, values, True
        self._slots, self._span = slots, span

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for stored, new in ((self.keys, keys), (self.values, values)):
            if self._slots is None:
                stored.narrow(2, 0, new.shape[2]).copy_(new)
            else:
                stored.scatter_(2, self._slots(new.shape), new.to(stored.dtype))
        if self._slots is None:
            return keys, values
        if self._span == self.keys.shape[2]:
            return self.keys, self.values
        return self.keys[:, :, : self._span], self.values[:, :, : self._span]

    def get_seq_length(self) -> Any:
        return 0 if self._slots is None else _NoCommonLength()


class Reach(NamedTuple):
    """What a causal mask stands for: rows from each length on, which see less far back than the window."""

    lengths: Tensor
    window: int | None


def reach_of(mask: Tensor) -> Reach | None:
    """None for a mask that the model has made, from ours or afresh."""
    return vars(mask).get("reach")


def slot_masks(
    windows: dict[str, int | None], positions: Tensor, span: int, dtype: torch.dtype
) -> Tensor | dict[str, Tensor]:
    """Additive `[batch, 1, rows, span]` masks, by layer type if there are several."""
    slots, lengths = torch.arange(span, device=positions.device), positions[:, 0].contiguous()
    positions = positions[:, None, :, None]
    masks = {}
    for kind, window in windows.items():
        hidden, chunked = slots > positions, kind == "chunked_attention"
        if window is not None:
            hidden |= slots < (positions - positions % window if chunked else positions - window + 1)
        mask = masks[kind] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(
            hidden, torch.finfo(dtype).min
        )
        if not chunked:
            vars(mask)["reach"] = Reach(lengths, window)
    return masks if len(masks) > 1 else masks[kind]
