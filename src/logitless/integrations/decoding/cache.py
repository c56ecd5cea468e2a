"""A transformers cache in which every sequence has its own length."""

from typing import Any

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
        super().__init__(
            layers=[_SlotLayer(*pair, positions, span) for pair in zip(keys, values, strict=True)]
        )


class _SlotLayer(DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor, positions: Tensor | None, span: int) -> None:
        self.keys, self.values, self.is_initialized = keys, values, True
        self._positions, self._span = positions, span

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for stored, new in ((self.keys, keys), (self.values, values)):
            if self._positions is None:
                stored[:, :, : new.shape[2]] = new
            else:
                stored.scatter_(2, self._positions[:, None, :, None].expand_as(new), new.to(stored.dtype))
        if self._positions is None:
            return keys, values
        return self.keys[:, :, : self._span], self.values[:, :, : self._span]

    def get_seq_length(self) -> Any:
        return 0 if self._positions is None else _NoCommonLength()


def slot_masks(
    windows: dict[str, int | None], positions: Tensor, span: int, dtype: torch.dtype
) -> Tensor | dict[str, Tensor]:
    """Additive `[batch, 1, rows, span]` masks, by layer type if there are several."""
    slots = torch.arange(span, device=positions.device)
    positions = positions[:, None, :, None]
    masks = {}
    for kind, window in windows.items():
        hidden = slots > positions
        if window is not None:
            chunked = kind == "chunked_attention"
            hidden |= slots < (positions - positions % window if chunked else positions - window + 1)
        masks[kind] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
    return masks if len(masks) > 1 else masks[kind]
