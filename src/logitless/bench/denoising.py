"""The denoising step beside its floors and its peers, from hidden states and from logits."""

from collections.abc import Callable, Container
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Categorical

from logitless.bench.heads import Sample
from logitless.bench.memory import peak_bytes
from logitless.bench.timing import median_ms
from logitless.decode.graphs import capture
from logitless.sampling import PackedHead, denoise, sample
from logitless.sampling.denoising.result import CANVAS
from logitless.verify.rule import relative_error

Runs = dict[str, Callable[[], Any]]
_PRODUCTS, _READING = "two bare products", "reading the logits once"
_JUDGED_ROWS, _SLICE = 256, 2**15


class Row(NamedTuple):
    name: str
    ms: float | None = None  # None if it ran out of memory
    mib: float | None = None  # peak, with the results but not the inputs or a packed head
    entropy_error: float | None = None
    embedding_error: float | None = None


class Found(NamedTuple):
    tokens: Tensor
    argmax: Tensor
    entropy: Tensor
    soft_embeddings: Tensor | None = None


def from_hidden(
    head: Sample, softcap: float | None, temperature: float, peers: Container[str], seconds: float
) -> list[Row]:
    hidden, weight, _, bias = head
    pack = partial(PackedHead, weight, bias=bias, softcap=softcap, like=hidden, rows=CANVAS)
    packed = pack()
    ours = partial(denoise, hidden, temperature=temperature, seed=0)
    operands = hidden, weight, bias, softcap, torch.tensor(temperature, device=hidden.device)
    routes: Runs = {
        "denoise, packed": partial(ours, packed),
        "denoise, dense": partial(ours, weight, bias=bias, softcap=softcap),
    }
    if packed.bits != 8 and (forced := pack(bits=8)).bits == 8:
        routes[f"denoise, 8 bits in place of {packed.bits}"] = partial(ours, forced)
    runs = routes | {_PRODUCTS: lambda: hidden @ weight.T @ weight}
    runs |= _chosen(peers, stock_step, _lean_step, operands)
    return measure(runs, hidden.device, seconds, routes, _truth(head, softcap, temperature))


def from_logits(
    head: Sample, softcap: float | None, temperature: float, peers: Container[str], seconds: float
) -> list[Row]:
    logits = _capped(head.hidden, head.weight, head.bias, softcap)
    truth = torch.special.entr((logits[:_JUDGED_ROWS].double() / temperature).softmax(1)).sum(1)
    operands = logits, torch.tensor(temperature, device=logits.device)
    ours = {"sample with stats": partial(sample, logits, temperature=temperature, seed=0, stats=True)}
    runs: Runs = {**ours, _READING: partial(logits.amax, 1)}
    runs |= _chosen(peers, lambda logits, heat: _stock_draws(logits / heat), _lean_draws, operands)
    return measure(runs, logits.device, seconds, ours, (truth, None))


def measure(
    runs: Runs,
    device: torch.device,
    seconds: float,
    graphed: Container[str] = (),
    truth: tuple[Tensor, Tensor | None] | None = None,
) -> list[Row]:
    """On a GPU, those in `graphed` are also timed as a graph replay."""
    rows, timed = [], {}
    for name, run in runs.items():
        try:
            found = run()
            errors = _errors(found, *truth) if truth and name not in (_PRODUCTS, _READING) else ()
            run()  # compiled code records its graphs on the second call
            rows.append(Row(name, None, peak_bytes(run, device) / 2**20, *errors))
        except torch.OutOfMemoryError:
            rows.append(Row(name))
            continue
        timed[name] = run
        if name in graphed and device.type == "cuda":
            rows.append(Row(f"{name}, graph"))
            timed[rows[-1].name] = capture(run, None)
    times = median_ms(timed, device, seconds)
    return [row._replace(ms=times.get(row.name)) for row in rows]


def stock_step(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None, temperature: Tensor | float
) -> Found:
    """The operations of transformers' DiffusionGemma."""
    logits = _capped(hidden, weight, bias, softcap) / temperature
    return _stock_draws(logits)._replace(soft_embeddings=stock_embeddings(logits, weight))


def stock_embeddings(logits: Tensor, weight: Tensor) -> Tensor:
    return logits.to(weight.dtype).softmax(1, dtype=torch.float32).to(weight.dtype) @ weight


def _capped(hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None) -> Tensor:
    logits = F.linear(hidden, weight, bias).float()
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def _stock_draws(logits: Tensor) -> Found:
    tokens = torch.multinomial(logits.softmax(1), 1)[:, 0]
    Categorical(logits=logits).entropy()  # once to accept, and again to stop
    return Found(tokens, logits.argmax(1), Categorical(logits=logits).entropy())


def _lean_draws(logits: Tensor, temperature: Tensor, weight: Tensor | None = None) -> Found:
    """One entropy pass, and Gumbel noise as a race of exponential waits: the fastest of four forms tried."""
    scaled = logits * (1 / temperature)
    top, argmax = scaled.max(1, keepdim=True)
    gaps = scaled - top
    masses = gaps.exp()
    total = masses.sum(1)
    tokens = (masses / -torch.rand_like(masses).log()).argmax(1)
    soft = None if weight is None else (masses.to(weight.dtype) @ weight / total[:, None]).to(weight.dtype)
    return Found(tokens, argmax[:, 0], total.log() - (masses * gaps).sum(1) / total, soft)


def _lean_step(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None, temperature: Tensor
) -> Found:
    return _lean_draws(_capped(hidden, weight, bias, softcap), temperature, weight)


@cache
def _compiled(function: Callable[..., Found]) -> Callable[..., Found]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def _chosen(
    peers: Container[str], stock: Callable[..., Found], lean: Callable[..., Found], operands: tuple[Any, ...]
) -> Runs:
    runs = {"transformers": lambda: stock(*operands), "compile": lambda: _compiled(lean)(*operands)}
    return {name: run for name, run in runs.items() if name in peers}


def _truth(head: Sample, softcap: float | None, temperature: float) -> tuple[Tensor, Tensor]:
    """Float32 products, a slice of the vocabulary at a time."""
    hidden, slices = head.hidden[:_JUDGED_ROWS].float(), head.weight.split(_SLICE)
    biases = [None] * len(slices) if head.bias is None else head.bias.float().split(_SLICE)
    logits = [_capped(hidden, rows.float(), bias, softcap) for rows, bias in zip(slices, biases, strict=True)]
    probs = torch.cat(logits, 1).double().div_(temperature).softmax(1)
    parts = [own.float() @ rows.float() for own, rows in zip(probs.split(_SLICE, 1), slices, strict=True)]
    return torch.special.entr(probs).sum(1), torch.stack(parts).sum(0)


def _errors(found: Any, entropy: Tensor, embeddings: Tensor | None) -> tuple[float, float | None]:
    return (
        relative_error(found.entropy[:_JUDGED_ROWS], entropy),
        None if embeddings is None else relative_error(found.soft_embeddings[:_JUDGED_ROWS], embeddings),
    )
