"""Tokens sorted by expert, and what happens to them around the two grouped products."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from logitless.counter import reference
from logitless.counter.products import Feed
from logitless.counter.reference import Routing
from logitless.counter.selftest import Variant, serves
from logitless.head import DTYPES

Activation = str | Callable[[Tensor], Tensor]


def route(choices: Tensor, experts: int, like: Tensor) -> Routing:
    """Sort the choices for the tokens `like`. An expert that does not exist is refused, with no host sync."""
    if _fused(like):
        from logitless.counter import routing_kernels

        routing, sound = routing_kernels.route(choices.long(), experts)
    else:
        routing, sound = reference.route(choices, experts), ((choices >= 0) & (choices < experts)).all()
    torch._assert_async(sound, "top_k_index names an expert that does not exist")
    return routing


def collect(by_row: Tensor, routing: Routing) -> Tensor:
    """Each token's sum over its rows. It gathers, because scattered sums would not repeat exactly."""
    if not _fused(by_row):
        return by_row[routing.rows].sum(1, dtype=by_row.dtype)
    from logitless.counter import routing_kernels

    return routing_kernels.collect(by_row, routing.rows)


def _fused(rows: Tensor) -> bool:
    if torch.compiler.is_compiling() or rows.dtype not in DTYPES or len(rows) == 0:
        return False
    return serves("routing", Variant(rows.device, rows.dtype, rows.shape[1]))


class Spread(Feed):
    def __init__(self, routing: Routing) -> None:
        self.routing = routing

    def traced(self, *inputs: Tensor) -> Tensor:
        return self.routing.spread(*inputs)

    def backward(self, upstream: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return self.traced(*inputs), collect(upstream, self.routing)


class Activate(Feed):
    """The activation times the routing weight. Weighting here spares keeping the experts' outputs."""

    def __init__(self, routing: Routing, activation: Activation, gated: bool) -> None:
        self.routing, self.order, self.activation, self.gated = routing, routing.order, activation, gated

    def after(self, output: Tensor) -> Tensor:
        return collect(output, self.routing)

    def before(self, upstream: Tensor) -> Tensor:
        return self.routing.spread(upstream)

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
