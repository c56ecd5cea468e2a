"""Draws from logits and from a packed head, beside their peers and floors."""

from collections.abc import Callable, Container, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.bench.heads import Sample
from logitless.bench.timing import median_ms
from logitless.decode.graphs import capture
from logitless.kernels.tiles import ceil_div
from logitless.sampling import PackedHead, sample

FILTERS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "none": {},
    "top-k 50, top-p 0.95": {"top_k": 50, "top_p": 0.95},
    "top-p 0.95": {"top_p": 0.95},
}
BATCHES = 8  # of different rows, as a draw's cost depends on them
_COLD_BYTES = 2**28  # read between two uses of the same codes: several times any GPU's cache
_LOOSENED = 50  # one entry in so many
Run = Callable[[Tensor], Any]


class Row(NamedTuple):
    name: str
    us: float
    eager_us: float | None = None  # with the host's work, where `us` is a graph replay's


def from_logits(head: Sample, filters: dict[str, Any], peers: Container[str], seconds: float) -> list[Row]:
    batches = F.linear(head.hidden, head.weight, head.bias).float().chunk(BATCHES)
    runs: dict[str, Run] = {"logitless": partial(sample, **filters, seed=1)}
    if (
        "flashinfer" in peers
        and batches[0].is_cuda
        and find_spec("flashinfer")
        and "temperature" not in filters
    ):
        runs["flashinfer"] = partial(_flashinfer, **filters)
    if "transformers" in peers:
        runs["transformers"] = partial(_transformers, **filters)
    return _measure(runs | {"reading the logits": partial(torch.amax, dim=1)}, batches, seconds)


def from_hidden(
    head: Sample, like: Tensor, filters: dict[str, Any], bits: int | None, seconds: float
) -> list[Row]:
    batches = head.hidden.chunk(BATCHES)
    copies = min(BATCHES, ceil_div(_COLD_BYTES * 3, head.weight.nbytes)) if like.is_cuda else 1
    weights = [head.weight, *(head.weight.clone() for _ in range(copies - 1))]
    pack = partial(PackedHead, bits=bits, bias=head.bias, like=like, rows=len(batches[0]))
    packed = [pack(weight) for weight in weights]
    runs = {
        f"logitless, {packed[0].bits} bits": _in_turn(partial(x.sample, **filters, seed=1) for x in packed)
    }
    if packed[0].codes is not None:
        loose = (_loosened(pack(weight)) for weight in weights)
        runs[f"the same, {1 / _LOOSENED:.0%} more to rescore"] = _in_turn(
            partial(x.sample, **filters, seed=1) for x in loose
        )
    after: Run = (
        partial(torch.argmax, dim=1) if "temperature" in filters else partial(sample, **filters, seed=1)
    )
    products = _in_turn(partial(F.linear, weight=weight, bias=head.bias) for weight in weights)
    runs["product, then draw"] = lambda rows: after(products(rows))
    runs["bare product"] = _in_turn(partial(F.linear, weight=weight) for weight in weights)
    return _measure(runs, batches, seconds)


def _in_turn(runs: Iterator[Run]) -> Run:
    turns = cycle(list(runs))
    return lambda rows: next(turns)(rows)


def _loosened(head: PackedHead) -> PackedHead:
    """With some bounds so wide that their entries are always rescored, as a wider real head's may be."""
    from logitless.kernels.quantize import ERROR

    assert head.codes is not None
    head.codes.facts[ERROR.value, ::_LOOSENED] *= 1000
    return head


def _measure(runs: dict[str, Run], batches: tuple[Tensor, ...], seconds: float) -> list[Row]:
    def each(run: Run) -> None:
        for batch in batches:
            run(batch)

    device = batches[0].device
    timed: dict[str, Callable[[], None]] = {name: partial(each, run) for name, run in runs.items()}
    for name, run in list(timed.items()):
        run()
        if device.type == "cuda":
            timed[f"{name}, graph"] = capture(run, None)
    us = {name: 1e3 * ms / len(batches) for name, ms in median_ms(timed, device, seconds).items()}
    return [
        Row(name, us[f"{name}, graph"], us[name]) if device.type == "cuda" else Row(name, us[name])
        for name in runs
    ]


def _flashinfer(logits: Tensor, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    from flashinfer import sampling

    noise = {"seed": 1, "offset": 0}
    if top_k:
        return sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p, **noise)
    if top_p < 1:
        return sampling.top_p_sampling_from_probs(sampling.softmax(logits), top_p, **noise)
    return sampling.sampling_from_logits(logits, **noise)


def _transformers(logits: Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    if temperature == 0:
        return logits.argmax(1)
    logits = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    logits = TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits
    return torch.multinomial(logits.softmax(1), 1)
