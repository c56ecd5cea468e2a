"""What decoding needs from the layers under a head."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Passed(NamedTuple):
    hidden: Tensor  # [batch, rows, dim], as the head takes it
    taps: Tensor | None = None  # [batch, rows, taps * dim]: the residual stream leaving each tapped layer


class Body(Protocol):
    """A model's layers with a static cache. Each sequence fills it from slot 0, so a slot is a position.

    The caller keeps the lengths. Slots past a sequence's length are never read, so dropping tokens, or a
    failed step, needs no undoing.
    """

    capacity: int
    keys: list[Tensor]  # for each layer, contiguous [batch, key heads, capacity, head width]
    values: list[Tensor]

    def prefill(self, tokens: Tensor, lengths: Tensor) -> Passed:
        """Start afresh from right-padded `[batch, rows]` prompts. Gives every row."""

    def extend(self, tokens: Tensor, lengths: Tensor) -> Passed:
        """Read `[batch, rows]` tokens causally, at the positions from each int64 length on. Never syncs."""
