"""The loss engines' self-tests."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.head import DTYPES, Head
from logitless.kernels.support import on_device, unsupported
from logitless.loss import dense, portable, reference, teacher_blocks
from logitless.loss.blocks import Blocks
from logitless.loss.job import (
    ARGMAX,
    ENTROPY,
    LOGIT_SUM,
    LSE,
    NLL,
    STAT_COLUMNS,
    Asked,
    Gradients,
    Job,
    Needs,
    Tokens,
)
from logitless.loss.objective import RESULT_COLUMNS, Statistics
from logitless.loss.request import Operands, Options
from logitless.verify.rule import SCREENED_GRADIENT_ERROR, Comparison, compare
from logitless.verify.selftest import Check, first_use, rehearsed

_TOKENS, _DIM, _VOCAB, _RANK = 170, 144, 1400, 16


class Variant(NamedTuple):
    """What selects a different build of the kernels. Each is tested when it is first used."""

    device: torch.device
    dtype: torch.dtype
    bias_dtype: torch.dtype | None = None
    capped: bool = False
    smoothed: bool = False
    trains_head: bool = True
    entropy: bool = False
    argmax: bool = False
    low_rank: bool = False
    beta: float | None = None  # of a divergence; any value between 0 and 1 counts as a half

    @staticmethod
    def of(job: Job) -> "Variant":
        (weight, bias, _, softcap, up, teacher), (entry_weights, entropy, argmax, beta) = job.head, job.asked
        return Variant(
            *(job.device, weight.dtype, None if bias is None else bias.dtype, softcap is not None),
            *(entry_weights is not None, job.needs.head, entropy, argmax, up is not None),
            None if teacher is None else 0.5 if 0 < beta < 1 else beta,
        )


def obstacle(engine: str, variant: Variant) -> str | None:
    """Why this Triton engine does not serve the variant, or None if it does."""
    return unsupported(variant.device, variant.dtype) or first_use(self_test, engine, variant, variant.device)


def triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the loss has no Triton path for this device and dtype, or None if it has one."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return obstacle("dense", Variant(device, dtype))


def checks(device: torch.device) -> Iterator[Check]:
    for dtype in DTYPES[:2]:
        yield "linear_cross_entropy", "small", dtype, "-", partial(self_test, "small", Variant(device, dtype))
    for path, dtypes in (("portable", DTYPES), ("dense", DTYPES[:2]), ("screened", DTYPES[:1])):
        general = path != "screened"
        for dtype in dtypes:
            plain = Variant(device, dtype)
            loaded = plain._replace(bias_dtype=dtype, capped=True, smoothed=general, low_rank=general)
            cases = [
                ("cross_entropy", "-", plain),
                ("cross_entropy", "bias, cap, smoothing, low rank" if general else "bias, cap", loaded),
                ("log_probs", "entropy", plain._replace(entropy=True, argmax=True)),
                *(
                    ("divergence", f"beta {beta}", plain._replace(beta=beta))
                    for beta in (0.0, 0.5, 1.0)
                    if general
                ),
            ]
            for op, options, variant in cases:
                yield f"linear_{op}", path, dtype, options, partial(self_test, path, variant)


def dense_blocks(variant: Variant) -> Blocks:
    """The dense engine's Triton blocks where they may serve, and otherwise the portable ones."""
    return _blocks("portable" if obstacle("dense", variant) else "dense", variant.beta is not None)


def _blocks(engine: str, divergence: bool) -> Blocks:
    if engine == "portable":
        return teacher_blocks.PORTABLE if divergence else portable
    from logitless.loss import dense_kernels, teacher_kernels

    return teacher_kernels.BLOCKS if divergence else dense_kernels


def self_test(engine: str, variant: Variant) -> dict[str, Comparison]:
    """Compare the "portable", "dense", "small" or "screened" engine with the reference, on ragged sizes."""
    device, on_cpu = variant.device, _job(variant, torch.device("cpu"))
    job = on_cpu if device.type == "cpu" else _job(variant, device)
    weights = torch.randn(
        _TOKENS, generator=torch.Generator("cpu").manual_seed(1), device="cpu", dtype=torch.float32
    )
    if engine == "small":  # a mean takes one gradient for all tokens
        weights = weights[0].expand(_TOKENS)
    truth = _by_reference(on_cpu, torch.float64, weights)
    # Stock's 16-bit error is the same anywhere, and the CPU spares loading its GPU kernels.
    stock = _by_reference(job if variant.dtype == torch.float32 else on_cpu, variant.dtype, weights)
    upstream = [weights.to(device), None, None, weights.to(device)]

    comparisons = {}
    with on_device(device):
        for route, (stats, gradients) in _outcomes(engine, job, upstream).items():
            if not isinstance(gradients, Gradients):
                raise RuntimeError("the guard rejected sound inputs")
            found: dict[str, Any] = {name: stats[:, column].cpu() for name, column in _RESULTS.items()}
            for name, gradient in gradients._asdict().items():
                found[f"{name} gradient"] = None if gradient is None else gradient.cpu().to(variant.dtype)
            for name in truth.keys() - {"logits"}:
                limit = SCREENED_GRADIENT_ERROR if engine == "screened" and "gradient" in name else None
                comparisons[route + name] = compare(
                    found[name].view_as(truth[name]), stock[name], truth[name], limit=limit
                )
            if variant.argmax:  # judged by its logit, since rounding may break a near tie either way
                chosen = truth["logits"].gather(1, stats[:, ARGMAX, None].cpu().long())[on_cpu.active, 0]
                best = truth["logits"].amax(1)[on_cpu.active]
                comparisons[route + "argmax"] = compare(
                    chosen.float(), best, best, limit=1e-3 if engine != "portable" else 1e-2
                )
        if engine in ("portable", "dense"):
            source, tripled = truth["hidden gradient"], torch.empty_like(job.tokens.hidden)
            _blocks(engine, False).rescale(source.float().to(device), stats.new_tensor(3), tripled)
            comparisons["rescaled gradient"] = compare(
                tripled.cpu(), (source * 3).to(variant.dtype), source * 3
            )
    return comparisons


_RESULTS = {"loss": NLL, "log-sum-exp": LSE, "entropy": ENTROPY, "logit sum": LOGIT_SUM}


def _by_reference(job: Job, dtype: torch.dtype, weights: Tensor) -> dict[str, Tensor]:
    """The results by name, and the gradients of the weighted loss and logit sum."""
    given: Any = Gradients(*(x if x is None else x.detach().to(dtype).requires_grad_() for x in job.inputs()))
    head, tokens, counted = job.head, job.tokens, job.tokens.labels >= 0
    options: dict[str, Any] = {"bias": given.bias, "logit_scale": head.scale, "softcap": head.softcap}
    if head.teacher is not None and tokens.teacher is not None:
        teacher = (tokens.teacher.to(dtype), head.teacher.weight.to(dtype))
        results = {
            "loss": reference.divergence(
                given.hidden, given.weight, *teacher, beta=job.asked.beta, mask=counted, **options
            )
        }
    else:
        options["low_rank"] = None if head.up is None else given[3:]
        exact = reference.log_probs(
            given.hidden, given.weight, tokens.labels, entropy=job.asked.entropy, **options
        )
        results = {"loss": -exact.log_probs, "log-sum-exp": exact.lse}
        if exact.entropy is not None:
            results["entropy"] = exact.entropy
        if job.asked.argmax or job.asked.entry_weights is not None:
            logits = results["logits"] = reference.logits(*given[:2], **options)
            if job.asked.entry_weights is not None:
                results["logit sum"] = logits @ job.asked.entry_weights.to(logits.dtype) * counted
    ((results["loss"] + results.get("logit sum", 0)) * weights.to(job.device)).sum().backward()
    gradients = {
        f"{name} gradient": x.grad
        for (name, x), need in zip(given._asdict().items(), job.needs, strict=True)
        if need
    }
    return {name: result.detach().cpu() for name, result in (results | gradients).items()}


def _outcomes(engine: str, job: Job, upstream: list[Tensor | None]) -> dict[str, tuple[Tensor, Any]]:
    """The statistics and gradients by each of the engine's routes."""
    routes: dict[str, Callable[[], tuple[Tensor, Callable[[Job, Any], Any]]]]
    if engine == "screened":
        from logitless.loss.screened.engine import begin, forward

        begun = rehearsed(partial(begin, job), job.device)
        routes = {"": partial(forward, job, begun, room=2**19, forced=True)}
    elif engine == "small":
        routes = {"": partial(_small, job, "none"), "mean ": partial(_small, job, "mean")}
    else:
        blocks = _blocks(engine, job.head.teacher is not None)
        tight = job._replace(workspace=2**19 if engine == "dense" else 2**20)
        routes = {
            "": partial(dense.forward, job, blocks),
            "recomputed ": partial(dense.forward, tight, blocks),
        }

    def run() -> dict[str, tuple[Tensor, Any]]:
        passes = {name: route() for name, route in routes.items()}
        return {name: (stats, backward(job, upstream)) for name, (stats, backward) in passes.items()}

    return run() if engine == "portable" else rehearsed(run, job.device)


def _small(job: Job, reduction: str) -> tuple[Tensor, Callable[[Job, Any], Gradients]]:
    """Its results as a table of statistics. A mean must agree with the table, and stands for a sum."""
    from logitless.loss import small

    (weight, bias, scale, softcap, *_), (hidden, labels, ignore_index, *_) = job.head, job.tokens
    given = Operands(hidden, weight, bias, None, None, labels)
    asked: dict[str, Any] = {"entropy": job.asked.entropy, "argmax": job.asked.argmax}
    options = Options(scale, softcap, ignore_index, "dense", None, statistics=True, **asked)
    columns, pull_back = small.evaluate(job.needs, given, options)
    stats = columns[0].new_zeros(_TOKENS, STAT_COLUMNS)
    stats[:, RESULT_COLUMNS] = torch.stack(columns, 1)
    if reduction == "none":
        return stats, lambda _, grads: pull_back(given, grads)
    (mean,), pull_back = small.evaluate(
        job.needs, given, options._replace(statistics=False, reduction="mean")
    )
    stats[:, NLL] *= mean * job.count / columns[0].sum()
    return stats, lambda _, grads: pull_back(given, [grads[0][0] * job.count])


def _job(variant: Variant, device: torch.device) -> Job:
    """A peaked head like a trained one's, from a generator of its own."""
    generator = torch.Generator("cpu").manual_seed(0)
    normal = partial(torch.randn, generator=generator, device="cpu", dtype=torch.float32)

    def placed(x: Tensor, used: bool = True, dtype: torch.dtype | None = variant.dtype) -> Any:
        return x.to(device, dtype) if used else None

    hidden, weight = normal(_TOKENS, _DIM) + normal(_DIM), normal(_VOCAB, _DIM) * (4 / _DIM**0.5)
    labels = (hidden @ weight.T + 3 * normal(_TOKENS, _VOCAB)).argmax(1)
    labels[::7] = -100
    taught, low_rank, trained = variant.beta is not None, variant.low_rank, variant.trains_head
    head = Head(
        placed(weight),
        placed(normal(_VOCAB), variant.bias_dtype is not None, variant.bias_dtype),
        0.9,
        30.0 if variant.capped else None,
        placed(normal(_VOCAB, _RANK) / 4, low_rank),
        Head(placed(weight[:, 32:].contiguous())) if taught else None,
    )
    extras = placed(normal(_TOKENS, _RANK), low_rank), placed(hidden[:, 32:].contiguous(), taught)
    entry_weights = placed(normal(_VOCAB).abs() / _VOCAB, variant.smoothed, torch.float32)
    return Job(
        head,
        Tokens(placed(hidden), labels.to(device), -100, *extras),
        Statistics(entry_weights, variant.entropy),
        Needs(True, trained, trained and head.bias is not None, low_rank, low_rank and trained),
        Asked(entry_weights, variant.entropy, variant.argmax, variant.beta or 0.0),
        active=(labels >= 0).nonzero()[:, 0].to(device),
    )
