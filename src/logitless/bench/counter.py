"""Counter weights beside dense ones under fused AdamW: the update alone, a whole step, and peak memory."""

import gc
from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import nn

from logitless.bench.counter_models import MakeExperts, Mixture, StockExperts, dense_experts
from logitless.bench.memory import peak_bytes
from logitless.bench.timing import median_ms
from logitless.counter import CounterExperts, CounterOptimizer
from logitless.counter.layers import random_matrix
from logitless.counter.paths import update
from logitless.counter.reference import Rule
from logitless.decode.graphs import capture

Step = Callable[[], object]
_BF16 = torch.bfloat16


class Sizes(NamedTuple):
    tokens: int
    experts: int
    dim: int
    hidden: int
    top_k: int


def update_runs(shape: tuple[int, ...], device: torch.device) -> dict[str, Step]:
    """Ways to apply one bfloat16 gradient, ours first, each already called once."""
    state, faults = random_matrix(shape, 11, 1.0, device, _BF16).state, torch.zeros((), device=device).int()
    dense = nn.Parameter(torch.randn(shape, dtype=_BF16, device=device))
    dense.grad = torch.randn_like(dense).mul_(1e-3)
    source = torch.ones(prod(shape) * 7 // 4, dtype=torch.uint8, device=device)
    return _warmed(
        {
            "counter update": partial(
                update, state, dense.grad, Rule(1e-3, 2e-4, 0.99, 1e-8, True), faults=faults
            ),
            "fused bfloat16 AdamW": torch.optim.AdamW([dense], fused=True).step,
            "floor: moving 3.5 bytes a weight": partial(torch.empty_like(source).copy_, source),
        }
    )


def _trainers(
    sizes: Sizes, layers: int, device: torch.device, graph: bool = False
) -> dict[str, Callable[[], Step]]:
    def build(make: MakeExperts, optimizer_for: Callable[..., torch.optim.Optimizer]) -> Step:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            x, upstream = torch.randn(2, sizes.tokens, sizes.dim, dtype=_BF16)
            model = nn.Sequential(*(Mixture(make, *sizes[1:]).to(_BF16) for _ in range(layers)))
        optimizer = optimizer_for(model.parameters(), capturable=graph)

        def step() -> None:
            model(x.detach().requires_grad_()).backward(upstream)
            optimizer.step()
            optimizer.zero_grad()

        return step

    # A rate this low keeps the routing balanced, so that every method does the same products throughout.
    adamw, ours = (
        partial(torch.optim.AdamW, lr=1e-7, fused=True),
        partial(CounterOptimizer, dense_lr=1e-7, scale_lr=0),
    )
    return {
        "counter, in backward": partial(build, CounterExperts, partial(ours, in_backward=True)),
        "counter": partial(build, CounterExperts, ours),
        "bfloat16, fused AdamW": partial(build, StockExperts, adamw),
        "the same with our routing and activation": partial(build, dense_experts, adamw),
    }


def step_runs(sizes: Sizes, device: torch.device, graph: bool = False) -> dict[str, Step]:
    """Forward, backward and update of one layer with its router, ours first, each already called once."""
    runs = _warmed({name: build() for name, build in _trainers(sizes, 1, device, graph).items()})
    return _warmed({name: _Replay(run) for name, run in runs.items()}) if graph else runs


def peak_mib(sizes: Sizes, layers: int, device: torch.device) -> dict[str, float]:
    """The peak of building a stack of layers and training it for two steps."""

    def train(build: Callable[[], Step]) -> None:
        step = build()
        step()
        step()

    peaks = {}
    for name, build in _trainers(sizes, layers, device).items():
        gc.collect()
        peaks[name] = peak_bytes(partial(train, build), device) / 2**20
    return peaks


def update_ms(shape: tuple[int, ...], device: torch.device, seconds: float) -> dict[str, float]:
    return median_ms(update_runs(shape, device), device, seconds)


def step_ms(sizes: Sizes, device: torch.device, seconds: float, graph: bool) -> dict[str, float]:
    return median_ms(step_runs(sizes, device, graph), device, seconds)


class _Replay:
    def __init__(self, step: Step) -> None:
        self._step, self._replay = step, capture(step, None)  # the step keeps its model's memory alive

    def __call__(self) -> None:
        self._replay()


def _warmed(runs: dict[str, Step]) -> dict[str, Step]:
    for run in runs.values():
        run()
    return runs
