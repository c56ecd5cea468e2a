"""The loss engines' self-tests."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.support import unsupported
from logitless.loss import dense, portable, reference
from logitless.loss.job import Gradients, Job, Needs, Tokens
from logitless.loss.objective import CrossEntropy
from logitless.verify.rule import SCREENED_GRADIENT_ERROR, Comparison, compare
from logitless.verify.selftest import first_use

_TOKENS, _DIM, _VOCAB = 170, 144, 1400


class Variant(NamedTuple):
    """What selects a different build of the kernels. Each is tested when it is first used."""

    device: torch.device
    dtype: torch.dtype
    bias_dtype: torch.dtype | None = None
    capped: bool = False
    smoothed: bool = False
    trains_head: bool = True

    @staticmethod
    def of(job: Job) -> "Variant":
        weight, bias, _, softcap = job.head
        bias_dtype = None if bias is None else bias.dtype
        smoothed = job.entry_weights is not None
        return Variant(job.device, weight.dtype, bias_dtype, softcap is not None, smoothed, job.needs.head)


def obstacle(engine: str, variant: Variant) -> str | None:
    """Why this Triton engine does not serve the variant, or None if it does."""
    device, dtype = variant[:2]
    return unsupported(device, dtype) or first_use(self_test, engine, variant, device)


def triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the loss has no Triton path for this device and dtype, or None if it has one."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return obstacle("dense", Variant(device, dtype))


def self_test(engine: str, variant: Variant) -> dict[str, Comparison]:
    """Compare the "portable", "dense" or "screened" engine with the reference, on ragged sizes."""
    hidden, head, labels, upstream = _inputs(variant)
    device, smoothing = variant.device, 0.1 * variant.smoothed
    needs = Needs(True, variant.trains_head, variant.trains_head and head.bias is not None)

    def by_reference(dtype: torch.dtype) -> list[Tensor]:
        inputs = [x.detach().to(dtype).requires_grad_() for x in (hidden, *head[:2]) if x is not None]
        losses = reference.cross_entropy(
            *inputs[:2],
            labels=labels,
            bias=None if head.bias is None else inputs[2],
            logit_scale=head.scale,
            softcap=head.softcap,
            reduction="none",
            label_smoothing=smoothing,
        )
        return [losses.detach(), *torch.autograd.grad((losses * upstream).sum(), inputs[: sum(needs)])]

    stock, truth = by_reference(variant.dtype), by_reference(torch.float64)
    placed = Head(head.weight.to(device), None if head.bias is None else head.bias.to(device), *head[2:])
    objective = CrossEntropy.over(placed, None, "none", smoothing, 0.0)
    tokens, active = Tokens(hidden.to(device), labels.to(device), -100), (labels != -100).nonzero()[:, 0]
    job = Job(placed, tokens, objective, needs, objective.entry_weights, active=active.to(device))

    comparisons = {}
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for route, (stats, gradients) in _outcomes(engine, job, upstream.to(device)).items():
            if gradients is None:
                raise RuntimeError("the guard rejected sound inputs")
            results = {"loss": objective.value(stats, tokens.labels)[0].cpu()}
            for name, gradient in gradients._asdict().items():
                if gradient is not None:
                    results[f"{name} gradient"] = gradient.cpu().to(variant.dtype)
            for (name, result), *others in zip(results.items(), stock, truth, strict=True):
                limit = SCREENED_GRADIENT_ERROR if engine == "screened" and name != "loss" else None
                comparisons[route + name] = compare(result, *others, limit=limit)
        if engine != "screened":
            tripled, source = torch.empty_like(tokens.hidden), truth[1].float()
            _blocks(engine).rescale(source.to(device), upstream.new_tensor(3).to(device), tripled)
            comparisons["rescaled gradient"] = compare(
                tripled.cpu(), (source * 3).to(variant.dtype), truth[1] * 3
            )
    return comparisons


def _blocks(engine: str) -> dense.Blocks:
    if engine == "portable":
        return portable
    from logitless.loss import dense_kernels

    return dense_kernels


def dense_blocks(variant: Variant) -> dense.Blocks:
    """The dense engine's Triton blocks where they may serve, and otherwise the portable ones."""
    return _blocks("portable" if obstacle("dense", variant) else "dense")


def _outcomes(engine: str, job: Job, upstream: Tensor) -> dict[str, tuple[Tensor, Gradients | None]]:
    """The statistics and gradients by each of the engine's routes."""
    routes: dict[str, Callable[[], tuple[Tensor, Callable[[Job, Tensor], Gradients | None]]]]
    if engine == "screened":
        from logitless.loss.screened.engine import forward
        from logitless.loss.screened.probe import probe

        routes = {"": partial(forward, job, probe(job), room=2**19, forced=True)}
    else:
        routes = {
            "": partial(dense.forward, job, _blocks(engine)),
            "recomputed ": partial(dense.forward, job._replace(workspace=2**19), _blocks(engine)),
        }

    def run() -> dict[str, tuple[Tensor, Gradients | None]]:
        passes = {name: route() for name, route in routes.items()}
        return {name: (stats, backward(job, upstream)) for name, (stats, backward) in passes.items()}

    if engine != "portable":
        from logitless.kernels.launch import rehearsing

        with rehearsing():
            run()
    return run()


def _inputs(variant: Variant) -> tuple[Tensor, Head, Tensor, Tensor]:
    """A peaked head like a trained one's, on the CPU, from a generator of its own."""
    generator = torch.Generator("cpu").manual_seed(0)
    normal = partial(torch.randn, generator=generator, device="cpu", dtype=torch.float32)
    hidden, weight = normal(_TOKENS, _DIM) + normal(_DIM), normal(_VOCAB, _DIM) * (4 / _DIM**0.5)
    labels = (hidden @ weight.T + 3 * normal(_TOKENS, _VOCAB)).argmax(1)
    labels[::7] = -100
    bias = None if variant.bias_dtype is None else normal(_VOCAB).to(variant.bias_dtype)
    head = Head(weight.to(variant.dtype), bias, 0.9, 30.0 if variant.capped else None)
    return hidden.to(variant.dtype), head, labels, normal(_TOKENS)
