"""The loss benchmark: forward and backward, beside the bare products and the peers."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.bench.heads import Sample
from logitless.bench.memory import peak_bytes
from logitless.bench.peers import LOSS_PEERS, Loss, Unfit
from logitless.bench.timing import median_ms
from logitless.loss import linear_cross_entropy, reference
from logitless.loss.record import record_engines
from logitless.verify.rule import relative_error

BARE = "bare products"


class Row(NamedTuple):
    name: str
    ms: float | None = None
    mib: float | None = None  # peak, beyond the inputs and their gradients
    hidden_error: float | None = None
    weight_error: float | None = None
    note: str = ""


def measure(
    sample: Sample, *, frozen: bool, peers: Iterable[str], seconds: float, **options: Any
) -> list[Row]:
    """One row for us, one for the bare products and one a peer. `options` go to `linear_cross_entropy`."""
    device, softcap = sample.hidden.device, options.get("softcap")
    bias = None if sample.bias is None else sample.bias.detach().requires_grad_(not frozen)
    hidden, weight = (
        sample.hidden.detach().requires_grad_(),
        sample.weight.detach().requires_grad_(not frozen),
    )
    sample = Sample(hidden, weight, sample.labels, bias)
    trained = [x for x in (hidden, weight, bias) if x is not None and x.requires_grad]
    truth = _true_gradients(sample, frozen, softcap)
    runs: dict[str, Callable[[], object]] = {}

    def prepared(name: str, loss: Loss) -> Row:
        def run() -> tuple[Tensor, ...]:
            return torch.autograd.grad(loss(), trained)

        with record_engines() as engines:
            errors = [relative_error(*pair) for pair in zip(run(), truth, strict=False)]
        mib = (peak_bytes(run, device) - sum(x.nbytes for x in trained)) / 2**20
        runs[name] = run
        note = f"{engines[0]} engine" if engines else ""
        return Row(name, None, mib, errors[0], None if frozen else errors[1], note)

    rows = [
        prepared("logitless", partial(linear_cross_entropy, *sample[:3], bias=bias, **options)),
        Row(BARE),
    ]
    for name in peers:
        try:
            rows.append(prepared(name, LOSS_PEERS[name](sample, softcap)))
        except ImportError as error:
            rows.append(Row(name, note=f"not installed ({error.name})"))
        except (Unfit, torch.OutOfMemoryError) as error:
            rows.append(Row(name, note=str(error).split(".  ")[0]))
    runs[BARE] = partial(torch.mm, hidden.detach(), weight.detach().T)
    runs[BARE]()
    times = median_ms(runs, device, seconds)
    products = 2 if frozen else 3
    times[BARE] *= products
    rows[1] = Row(BARE, note=f"{products} x one product")
    return [row._replace(ms=times.get(row.name)) for row in rows]


def _true_gradients(sample: Sample, frozen: bool, softcap: float | None) -> list[Tensor]:
    """The reference's gradients in float32, summed over chunks of tokens."""
    hidden, weight = sample.hidden.detach().float().requires_grad_(), sample.weight.detach().float()
    bias = None if sample.bias is None else sample.bias.detach().float()
    weight.requires_grad_(not frozen)
    count = (sample.labels != -100).sum().clamp(min=1)
    for part, labels in zip(hidden.split(1024), sample.labels.split(1024), strict=True):
        (
            reference.cross_entropy(part, weight, labels, bias=bias, softcap=softcap, reduction="sum") / count
        ).backward()
    return [x.grad for x in (hidden, weight) if x.grad is not None]
