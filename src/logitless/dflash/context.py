"""A drafter at work: its keys and values of the text so far, and blocks drafted from them."""

from typing import Protocol

import torch
from torch import Tensor

from logitless.dflash.drafter import Drafter


class Context(Protocol):
    """A static cache in which a slot is a position. The caller keeps the lengths. Nothing here syncs."""

    keys: list[Tensor]  # for each layer, [batch, key heads, capacity, head width]
    values: list[Tensor]

    def add(self, taps: Tensor, starts: Tensor) -> None:
        """Store `[batch, rows, taps * dim]` rows from each int64 start on. They must fit the capacity."""

    def block(self, anchors: Tensor, lengths: Tensor) -> Tensor:
        """Normed rows `[batch, block size, dim]` for anchor tokens at the positions `lengths`.

        Slots at or past a sequence's length are hidden, whatever they hold.
        """


class PortableContext:
    def __init__(self, drafter: Drafter, embedding: Tensor, batch: int, capacity: int) -> None:
        config = drafter.config
        shape = (2, config.num_hidden_layers, batch, config.num_key_value_heads, capacity, config.head_dim)
        self.keys, self.values = map(list, torch.zeros(shape, dtype=drafter.dtype, device=drafter.device))
        self._drafter, self._embedding = drafter, embedding

    @torch.no_grad()
    def add(self, taps: Tensor, starts: Tensor) -> None:
        positions = starts[:, None] + torch.arange(taps.shape[1], device=taps.device)
        added = self._drafter.keys_and_values(taps, positions)
        slots = positions[:, None, :, None].expand_as(added[0][0])
        for keys, values, (new_keys, new_values) in zip(self.keys, self.values, added, strict=True):
            keys.scatter_(2, slots, new_keys)
            values.scatter_(2, slots, new_values)

    @torch.no_grad()
    def block(self, anchors: Tensor, lengths: Tensor) -> Tensor:
        span = int(lengths.max()) if lengths.is_cpu else self.keys[0].shape[2]
        slots = torch.arange(span, device=lengths.device)
        stale = (slots >= lengths[:, None])[:, None, :, None]  # a mask alone would let their NaNs through
        pairs = zip(self.keys, self.values, strict=True)
        context = [
            (k[:, :, :span].masked_fill(stale, 0), v[:, :, :span].masked_fill(stale, 0)) for k, v in pairs
        ]
        return self._drafter(context, self._embedding, anchors[:, None], lengths[:, None])[:, 0]


def open_context(drafter: Drafter, embedding: Tensor, batch: int, capacity: int) -> Context:
    """The fastest context for a drafter that `Drafter.beside` has placed."""
    from logitless.dflash.fused_selftest import obstacle

    if obstacle(drafter):
        return PortableContext(drafter, embedding, batch, capacity)
    from logitless.dflash.fused import FusedContext

    return FusedContext(drafter, embedding, batch, capacity)
