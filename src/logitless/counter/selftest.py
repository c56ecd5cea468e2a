"""The counter kernels' self-tests."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.counter import codes, reference
from logitless.counter.codes import MAX_TICKS, State
from logitless.head import DTYPES
from logitless.kernels.support import on_device, unsupported
from logitless.verify.rule import Comparison, compare
from logitless.verify.selftest import Check, Results, first_use

_DIFFERING_CODES = 1e-3
_RULE = reference.Rule(lr=0.01, scale_lr=0.01, beta=0.9, eps=1e-3, bias_correction=True)


class Variant(NamedTuple):
    """What selects a different build of a kernel."""

    device: torch.device
    dtype: torch.dtype
    width: int
    ticks: int = MAX_TICKS
    activation: str = "silu"
    gated: bool = True


def serves(path: str, variant: Variant) -> bool:
    """Whether the "update", "expand", "routing" or "activation" kernels may serve."""
    # These kernels hold no product, so float32 gains from them as the 16-bit types do.
    obstacle = unsupported(variant.device, torch.bfloat16)
    return not (obstacle or first_use(self_test, f"counter {path}", variant, variant.device))


def self_test(path: str, variant: Variant) -> Results:
    test = _TESTS[path.removeprefix("counter ")]
    with on_device(variant.device), torch.device("cpu"):
        return test(variant, torch.Generator().manual_seed(0))


def checks(device: torch.device) -> Iterator[Check]:
    if unsupported(device, torch.bfloat16):
        return
    for path, dtype in product(_TESTS, DTYPES):
        yield "counter", path, dtype, "-", partial(self_test, f"counter {path}", Variant(device, dtype, 176))


def compare_codes(result: State, truth: State) -> Comparison:
    """The share of codes that differ, and the most ticks by which one does."""
    ours, theirs = (codes.unpack(state.codes) for state in (result, truth))
    (value, counter), (true_value, true_counter) = (codes.decode(x, truth.ticks) for x in (ours, theirs))
    distance = ((value - true_value) * truth.ticks + counter - true_counter).abs().max().item()
    return Comparison(
        (ours != theirs).count_nonzero().item() / ours.numel(), 0, _DIFFERING_CODES, distance, 1
    )


def arbitrary_state(shape: tuple[int, ...], ticks: int, generator: torch.Generator) -> State:
    """A state on the CPU in which every code is as likely as any other."""
    state = codes.blank(shape, ticks, 12345, "cpu")
    state.codes.copy_(codes.pack(torch.randint(6 * ticks - 3, shape, generator=generator), ticks))
    state.scale.uniform_(0.02, 0.2, generator=generator)
    state.moment.uniform_(0, 1, generator=generator)
    state.steps.random_(20, generator=generator)
    return state


def _update(variant: Variant, generator: torch.Generator) -> Results:
    from logitless.counter import update_kernel

    device, shape = variant.device, (3, max(7, 4096 // variant.width), variant.width)
    truth = arbitrary_state(shape, variant.ticks, generator)
    gradient = torch.randn(shape, generator=generator).to(variant.dtype)
    gradient[1], gradient[2, 3, -1] = 0, torch.nan
    state, faults = truth.copy_to(device), torch.zeros((), dtype=torch.int32, device=device)
    skip = torch.zeros((), dtype=torch.float32, device=device)
    update_kernel.update(state, gradient.to(device), _RULE, skip, faults)
    reference.update(truth, gradient, _RULE, None, torch.zeros((), dtype=torch.int32))
    state = state.copy_to(torch.device("cpu"))
    return {
        "codes": compare_codes(state, truth),
        "scales": _within(1e-5, state.scale, truth.scale),
        "second moments": _within(1e-5, state.moment, truth.moment),
        "step counts": _within(1e-9, state.steps.float(), truth.steps),
        "count of faults": _within(1e-9, faults.float().cpu()[None], torch.ones(1)),
    }


def _expand(variant: Variant, generator: torch.Generator) -> Results:
    from logitless.counter import expand_kernel

    state = arbitrary_state((3, 7, variant.width), variant.ticks, generator)
    truth = torch.empty(state.shape, dtype=variant.dtype)
    reference.expand(state.codes, state.scale, state.ticks, truth)
    state, dense = state.copy_to(variant.device), torch.full_like(truth, torch.nan, device=variant.device)
    expand_kernel.expand(state.codes, state.scale, state.ticks, dense)
    return {"weights": _within(1e-9, dense.cpu(), truth)}


def _routing(variant: Variant, generator: torch.Generator) -> Results:
    from logitless.counter import routing_kernels

    choices = torch.tensor([0, 1, 3])[torch.randint(3, (700, 3), generator=generator)]
    truth, (routing, sound) = (
        reference.route(choices, 5),
        routing_kernels.route(choices.to(variant.device), 5),
    )
    found, wanted = (torch.cat([x.flatten().cpu() for x in parts]).double() for parts in (routing, truth))
    by_row, rows = (
        torch.randn(30, variant.width, generator=generator).to(variant.dtype),
        truth.rows[:10].int() % 30,
    )
    sums = routing_kernels.collect(by_row.to(variant.device), rows.to(variant.device)).cpu()
    return {
        "sorted choices": _within(1e-12, found * sound.item(), wanted),
        "tokens' sums": compare(sums, by_row[rows].sum(1), by_row.double()[rows].sum(1)),
    }


def _activation(variant: Variant, generator: torch.Generator) -> Results:
    from logitless.counter import activation_kernel

    rows, kind = 40, (variant.activation, variant.gated)
    before, weights, upstream = (
        torch.randn(shape, generator=generator).to(variant.dtype)
        for shape in ((rows, variant.width * (1 + variant.gated)), (rows,), (rows, variant.width))
    )
    order = torch.randperm(rows, generator=generator, dtype=torch.int32)

    def by_autograd(dtype: torch.dtype) -> list[Tensor]:
        x, w = (tensor.detach().to(dtype).requires_grad_() for tensor in (before, weights))
        after = reference.activate(x, *kind) * w[order, None]
        return [after, after, *torch.autograd.grad(after, (x, w), upstream.to(dtype))]

    stock, truth = by_autograd(variant.dtype), by_autograd(torch.float64)
    before, weights, order, upstream = (x.to(variant.device) for x in (before, weights, order, upstream))
    weights = weights.float()  # as routers give them
    found = [
        activation_kernel.forward(before, weights, order, *kind),
        *activation_kernel.backward(upstream, before, weights, order, *kind),
    ]
    names = ("activation", "recomputed activation", "activation's gradient", "routing weights' gradient")
    limit = 1e-5 if variant.dtype == torch.float32 else None
    return {
        name: compare(found[i].cpu().to(variant.dtype), stock[i], truth[i], limit=limit)
        for i, name in enumerate(names)
    }


def _within(limit: float, result: Tensor, truth: Tensor) -> Comparison:
    return compare(result, truth, truth, limit=limit)


_TESTS = {"update": _update, "expand": _expand, "routing": _routing, "activation": _activation}
