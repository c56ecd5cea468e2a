"""Mixtures of experts to measure counter weights on, and their dense rivals."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from logitless.counter.layers import DenseMatrix, Experts
from logitless.counter.reference import activate, route

MakeExperts = Callable[[int, int, int], nn.Module]  # from their number, width and hidden width


def _stacks(count: int, dim: int, hidden: int) -> list[Tensor]:
    return [
        torch.randn(shape).div_(shape[2] ** 0.5) for shape in ((count, 2 * hidden, dim), (count, dim, hidden))
    ]


class StockExperts(nn.Module):
    """Gated experts in stock PyTorch: grouped products over tokens sorted by expert."""

    def __init__(self, count: int, dim: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = map(nn.Parameter, _stacks(count, dim, hidden))

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        routing = route(choices, len(self.up))
        before = functional.grouped_mm(routing.spread(x), self.up.mT, offs=routing.ends)
        rows = functional.grouped_mm(activate(before, "silu", True), self.down.mT, offs=routing.ends)
        by_token = rows.index_select(0, routing.rows.flatten()).unflatten(0, choices.shape)
        return (by_token * weights[..., None].to(x.dtype)).sum(1)


def dense_experts(count: int, dim: int, hidden: int) -> nn.Module:
    """The counter layer's own routing and activation kernels around dense weights."""
    return Experts(*map(DenseMatrix, _stacks(count, dim, hidden)))  # type: ignore[arg-type]


class Mixture(nn.Module):
    """A residual layer of experts behind a top-k router."""

    def __init__(self, make: MakeExperts, count: int, dim: int, hidden: int, top_k: int) -> None:
        super().__init__()
        self.router, self.top_k = nn.Linear(dim, count, bias=False), top_k
        self.experts = make(count, dim, hidden)

    def forward(self, x: Tensor) -> Tensor:
        normed = functional.rms_norm(x, x.shape[-1:])
        best, choices = self.router(normed).topk(self.top_k)
        return x + self.experts(normed, choices, best.softmax(-1, dtype=torch.float32))
