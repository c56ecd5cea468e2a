"""Running a task: time, memory and gradient error, beside the bare products and the peers."""

from collections.abc import Callable, Container
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.bench.heads import Sample
from logitless.bench.memory import peak_bytes
from logitless.bench.peers import OURS_COMPILED, Peers, Scalar, Unfit, compiled
from logitless.bench.tasks import Task
from logitless.bench.timing import median_ms
from logitless.loss.record import record_engines
from logitless.verify.rule import relative_error

BARE = "bare products"
_TRUTH_TOKENS = 512


class Row(NamedTuple):
    name: str
    ms: float | None = None
    mib: float | None = None  # peak, beyond the inputs and their gradients
    hidden_error: float | None = None
    weight_error: float | None = None
    note: str = ""


def measure(
    task: Task, sample: Sample, gradients: int, peers: Container[str], seconds: float, autocast: bool = False
) -> list[Row]:
    """One row for us, one for the bare products and one a peer.

    `gradients` is 0 for forward alone, 1 for a frozen head and 2 for a trained one.
    `autocast` is to bfloat16.
    """
    device, truth = sample.hidden.device, _true_gradients(task, sample, gradients)
    sample, trained = _differentiable(sample, gradients)
    runs: dict[str, Callable[[], object]] = {}

    def prepared(name: str, scalar: Scalar) -> Row:
        def run() -> tuple[Tensor, ...]:
            with torch.autocast(device.type, torch.bfloat16) if autocast else nullcontext():
                result = scalar(sample)
            return torch.autograd.grad(result, trained) if trained else ()

        with record_engines() as engines:
            errors = [*(relative_error(*pair) for pair in zip(run(), truth, strict=True)), None, None]
        mib = (peak_bytes(run, device) - sum(x.nbytes for x in trained)) / 2**20
        runs[name] = run
        return Row(name, None, mib, errors[0], errors[1], f"{engines[0]} engine" if engines else "")

    products = task.forward_products + gradients
    rows = [prepared("logitless", task.ours), Row(BARE, note=f"{products} x one product")]
    torch.compiler.reset()  # or, after several shapes, it would stop compiling
    others: Peers = {OURS_COMPILED: partial(compiled, task.ours), **task.peers}
    for name in filter(peers.__contains__, others):
        try:
            rows.append(prepared(name, others[name]()))
        except ImportError as error:
            rows.append(Row(name, note=f"not installed ({error.name})"))
        except Unfit as error:
            rows.append(Row(name, note=str(error)))
        except torch.OutOfMemoryError:
            rows.append(Row(name, note="out of memory"))
    hidden, weight = (x.detach().bfloat16() if autocast else x.detach() for x in sample[:2])
    runs[BARE] = partial(torch.mm, hidden, weight.T)
    runs[BARE]()
    times = median_ms(runs, device, seconds)
    times[BARE] *= products
    return [row._replace(ms=times.get(row.name)) for row in rows]


def _differentiable(sample: Sample, gradients: int) -> tuple[Sample, list[Tensor]]:
    hidden, weight = (
        sample.hidden.detach().requires_grad_(gradients > 0),
        sample.weight.detach().requires_grad_(gradients > 1),
    )
    bias = None if sample.bias is None else sample.bias.detach().requires_grad_(gradients > 1)
    return Sample(hidden, weight, sample.labels, bias), [
        x for x in (hidden, weight, bias) if x is not None and x.requires_grad
    ]


def _true_gradients(task: Task, sample: Sample, gradients: int) -> list[Tensor]:
    """The reference's gradients in float32, summed over chunks of tokens."""
    wide, trained = _differentiable(sample.to(sample.hidden.device, torch.float32), gradients)
    for start in range(0, len(wide.hidden) if trained else 0, _TRUTH_TOKENS):
        task.share(wide, slice(start, start + _TRUTH_TOKENS)).backward()
    return [x.grad for x in trained if x.grad is not None]
