"""The loss engines' self-tests."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.support import unsupported
from logitless.loss import dense, portable, reference
from logitless.loss.job import Gradients, Job, Needs, Tokens
from logitless.loss.objective import CrossEntropy
from logitless.verify.rule import SCREENED_GRADIENT_ERROR, Comparison, compare
from logitless.verify.selftest import first_use

_TOKENS, _DIM, _VOCAB = 300, 208, 2500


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
    return unsupported(device, dtype) or first_use(
        (engine, variant), f"the {engine} loss engine", device, partial(self_test, engine, variant)
    )


def triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the loss has no Triton path for this device and dtype, or None if it has one."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return obstacle("dense", Variant(device, dtype))


def self_test(engine: str, variant: Variant) -> dict[str, Comparison]:
    """Compare the "portable", "dense" or "screened" engine with the reference, on ragged sizes."""
    hidden, head, labels, upstream = _inputs(variant)
    smoothing = 0.1 * variant.smoothed
    needs = Needs(True, variant.trains_head, variant.trains_head and head.bias is not None)

    def by_reference(device: torch.device | str, dtype: torch.dtype) -> list[Tensor]:
        h, w, b = (
            x if x is None else x.to(device, dtype).detach().requires_grad_() for x in (hidden, *head[:2])
        )
        assert h is not None and w is not None
        options: dict[str, Any] = {
            "logit_scale": head.scale,
            "softcap": head.softcap,
            "label_smoothing": smoothing,
        }
        losses = reference.cross_entropy(h, w, labels.to(device), bias=b, reduction="none", **options)
        inputs = [x for x, need in zip((h, w, b), needs, strict=True) if need and x is not None]
        return [x.cpu() for x in (losses.detach(), *torch.autograd.grad(losses, inputs, upstream.to(losses)))]

    truth, stock = by_reference("cpu", torch.float64), by_reference("cpu", variant.dtype)
    device = variant.device
    placed = head._replace(
        weight=head.weight.to(device), bias=None if head.bias is None else head.bias.to(device)
    )
    objective = CrossEntropy.over(placed, None, "none", smoothing, 0.0)
    job = Job(
        placed, Tokens(hidden.to(device), labels.to(device), -100), objective, needs, objective.entry_weights
    )

    comparisons = {}
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for route, (stats, backward) in _routes(engine, job).items():
            gradients = backward(job._replace(active=_active(job)), upstream.to(device))
            if gradients is None:
                raise RuntimeError("the guard rejected sound gradients")
            results = {"loss": objective.value(stats, job.tokens.labels)[0]}
            results |= {
                f"{name} gradient": g.to(variant.dtype)
                for name, g in gradients._asdict().items()
                if g is not None
            }
            for (name, result), *others in zip(results.items(), stock, truth, strict=True):
                limit = SCREENED_GRADIENT_ERROR if engine == "screened" and name != "loss" else None
                comparisons[route + name] = compare(result.cpu(), *others, limit=limit)
    return comparisons


def _active(job: Job) -> Tensor:
    return (job.tokens.labels != job.tokens.ignore_index).nonzero()[:, 0]


def _routes(engine: str, job: Job) -> dict[str, tuple[Tensor, Callable[[Job, Tensor], Gradients | None]]]:
    active = _active(job)
    job = job._replace(active=active)
    if engine == "screened":
        from logitless.loss.screened.engine import forward
        from logitless.loss.screened.probe import probe

        result = forward(job, active, probe(job, active), room=2**21, forced=True)
        if result is None:
            raise RuntimeError("the guard rejected sound logits")
        return {"": result}
    blocks: dense.Blocks = portable
    if engine == "dense":
        from logitless.loss import dense_kernels

        blocks = dense_kernels
    return {
        "": dense.forward(job, blocks),
        "recomputed ": dense.forward(job._replace(workspace=3 * 2**19), blocks),
    }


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
