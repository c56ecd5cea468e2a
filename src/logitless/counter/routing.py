"""Tokens sorted by expert, and what happens to them around the two grouped products."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.counter import reference
from logitless.counter.products import Feed
from logitless.counter.selftest import Variant, serves
from logitless.head import DTYPES

Activation = str | Callable[[Tensor], Tensor]


class Routing(NamedTuple):
    """Each token makes a row for each of its choices. The rows are sorted by expert."""

    order: Tensor  # each row's place among the flattened choices
    tokens: Tensor  # of each row
    rows: Tensor  # [tokens, choices]
    ends: Tensor  # where each expert's rows end

    def spread(self, by_token: Tensor) -> Tensor:
        return by_token.index_select(0, self.tokens)

    def collect(self, by_row: Tensor) -> Tensor:
        """Each token's sum over its rows. It gathers, because scattered sums would not repeat exactly."""
        return (
            by_row.index_select(0, self.rows.flatten())
            .unflatten(0, self.rows.shape)
            .sum(1, dtype=by_row.dtype)
        )


def route(choices: Tensor, count: int) -> Routing:
    experts = choices.flatten().long()
    order = (experts.byte() if count <= 256 else experts).argsort(stable=True)  # a radix pass for each byte
    numbers = torch.arange(len(order), device=order.device)
    # Scattering also refuses an expert that does not exist, with no host sync.
    sizes = order.new_zeros(count).scatter_add_(0, experts, torch.ones_like(order))
    rows = torch.empty_like(order).scatter_(0, order, numbers).view(choices.shape)
    return Routing(order, order // choices.shape[1], rows, sizes.cumsum(0, dtype=torch.int32))


class Spread(Feed):
    def __init__(self, routing: Routing) -> None:
        self.routing = routing

    def traced(self, *inputs: Tensor) -> Tensor:
        return self.routing.spread(*inputs)

    def backward(self, upstream: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return self.traced(*inputs), self.routing.collect(upstream)


class Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, by_row: Tensor, routing: Routing) -> Tensor:
        ctx.routing = routing
        return routing.collect(by_row)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.routing.spread(upstream), None


class Activate(Feed):
    """The activation times the routing weight. Weighting here spares keeping the experts' outputs."""

    def __init__(self, order: Tensor, activation: Activation, gated: bool) -> None:
        self.order, self.activation, self.gated = order, activation, gated

    def traced(self, *inputs: Tensor) -> Tensor:
        (before, weights), activation = inputs, self.activation
        after = (
            activation(before) if callable(activation) else reference.activate(before, activation, self.gated)
        )
        return (after * weights[self.order, None]).to(before.dtype)

    def forward(self, *inputs: Tensor) -> Tensor:
        before, weights = inputs
        if not (name := self._fused(before)):
            return self.traced(before, weights)
        from logitless.counter import activation_kernel

        return activation_kernel.forward(before, weights, self.order, name, self.gated)

    def backward(self, upstream: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        before, weights = inputs
        if name := self._fused(before):
            from logitless.counter import activation_kernel

            return activation_kernel.backward(upstream, before, weights, self.order, name, self.gated)
        with torch.enable_grad():
            leaves = before.detach().requires_grad_(), weights.detach().requires_grad_()
            after = self.traced(*leaves)
        return after.detach(), *torch.autograd.grad(after, leaves, upstream)

    def _fused(self, before: Tensor) -> str | None:
        """The activation's name, if the kernel serves it."""
        if callable(self.activation) or before.dtype not in DTYPES or len(before) == 0:
            return None
        width = before.shape[1] // (1 + self.gated)
        variant = Variant(before.device, before.dtype, width, activation=self.activation, gated=self.gated)
        return self.activation if serves("activation", variant) else None
