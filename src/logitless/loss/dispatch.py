"""Choosing an engine. The choice depends on shapes and values, never on a clock."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from logitless.kernels.tiles import tiles_for
from logitless.loss import dense
from logitless.loss.job import STAT_COLUMNS, Backward, Gradients, Job, Needs
from logitless.loss.record import announce
from logitless.loss.request import Operands, Options
from logitless.loss.selftest import Variant, dense_blocks, obstacle

T = TypeVar("T")

METHODS = ("auto", "dense", "screened")
# Multiply-adds in one product, from which waiting for the device to count the ignored tokens pays.
_WORTH_A_SYNC = 2**38
_MULTIPLY_ADDS_PER_MS = 3.6e11


def forward(job: Job, method: str) -> tuple[Tensor, Backward]:
    forced = method == "screened"
    if method != "dense" and _may_screen(job, forced):
        job, result = _screened(job, forced)
    else:
        job, result = _without_ignored(job), None
    stats, backward = result or _dense(job, announced=True)
    active = job.active
    return stats, lambda job, grad: backward(job._replace(active=active), grad)


def in_engine(device: torch.device, run: Callable[..., T], *arguments: Any) -> T:
    """Run an engine: Triton launches on the current device, and autocast would narrow float32 sums."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return in_engine(device, run, *arguments)
    if torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):
            return run(*arguments)
    return run(*arguments)


def takes_short_way(needs: Needs, given: Operands, options: Options) -> bool:
    """Whether `small.py` serves."""
    _, weight, bias, _, up, labels, class_weight, _, teacher, _ = given
    if up is not None or class_weight is not None or teacher is not None or options.method == "screened":
        return False
    if (
        options.label_smoothing
        or options.z_loss
        or options.workspace_mib
        or not is_small(labels, *weight.shape)
    ):
        return False
    plain = (labels.device, weight.dtype, None if bias is None else bias.dtype, options.softcap is not None)
    variant = Variant(*plain, False, needs.head, options.entropy, options.argmax)
    return obstacle("small", variant) is None


def is_small(labels: Tensor, vocab: int, dim: int) -> bool:
    """Too small for the screen, for dropping ignored tokens, and for more than one block."""
    logits = labels.shape[0] * max(vocab, 256)
    return labels.is_cuda and 0 < logits <= 2**28 and logits * dim < _WORTH_A_SYNC


def _capturing(job: Job) -> bool:
    return job.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _without_ignored(job: Job) -> Job:
    """List the tokens that count, unless waiting for the device would cost more than it saves."""
    labels = job.tokens.labels
    if labels.is_cuda and (job.count * job.head.vocab * job.head.dim < _WORTH_A_SYNC or _capturing(job)):
        return job
    counted = labels != job.tokens.ignore_index
    if not labels.is_cuda:  # there, the kernels assert it
        check_labels(job.tokens.labels, job.tokens.ignore_index, job.head.vocab)
    active = counted.nonzero()[:, 0]
    return job if active.shape == labels.shape else job._replace(active=active)


def check_labels(labels: Tensor, ignore_index: int, vocab: int) -> None:
    unknown = labels[(labels != ignore_index) & ((labels < 0) | (labels >= vocab))]
    if len(unknown):
        raise ValueError(
            f"label {unknown[0]} is outside the vocabulary of {vocab} entries, "
            f"and is not ignore_index ({ignore_index})"
        )


def _zero_gradients(job: Job, grad: Any) -> Gradients:
    return Gradients(
        *(
            torch.zeros_like(x) if need and x is not None else None
            for x, need in zip(job.inputs(), job.needs, strict=True)
        )
    )


def _dense(job: Job, announced: bool) -> tuple[Tensor, Backward]:
    blocks = dense_blocks(Variant.of(job))
    if announced:
        announce(blocks.NAME)
    if job.count == 0:
        return job.per_token(STAT_COLUMNS, torch.float32), _zero_gradients
    return dense.forward(job, blocks)


def _may_screen(job: Job, forced: bool) -> bool:
    head = job.head
    if head.weight.dtype != torch.bfloat16 or job.asked.entry_weights is not None or head.up is not None:
        return False
    if job.count == 0 or head.vocab < 1024 or head.scale == 0 or head.teacher is not None:
        return False
    if not forced and not (
        _screen_pays(job, 5000 / head.vocab, probed=False) and tiles_for(job.device).fast_int8
    ):
        return False
    # The dense engine is its fallback, also in a graph, where no self-test can run.
    if _capturing(job) or obstacle("dense", Variant.of(job)) or obstacle("screened", Variant.of(job)):
        return False
    from logitless.loss.screened.engine import room_for

    return room_for(job) > 0


def _screened(job: Job, forced: bool) -> tuple[Job, tuple[Tensor, Backward] | None]:
    """The job without its ignored tokens, and the screened result unless the probe advises against it."""
    from logitless.loss.screened import engine

    begun = engine.begin(job)
    counted, labels_known, _, density = begun.verdict()
    if not labels_known:
        check_labels(job.tokens.labels, job.tokens.ignore_index, job.head.vocab)
    if counted < job.count:
        job = job._replace(active=begun.opening.found.tokens[:counted])
    if counted == 0 or not (density >= 0 if forced else _screen_pays(job, density, probed=True)):
        return job, None
    announce("screened")
    stats, backward = engine.forward(job, begun, engine.room_for(job), forced)
    return job, (stats, partial(_screened_backward, [backward]))


def _screened_backward(attempts: list[Any], job: Job, grad: Any) -> Gradients:
    from logitless.loss.screened.engine import workspace_for

    # Popped, so that the tables are freed before the dense engine takes its memory.
    result = attempts.pop()(job, grad)
    if isinstance(result, Gradients):
        return result
    job = job._replace(workspace=workspace_for(job))
    if result.stats is None:
        return _dense(job, announced=False)[1](job, grad)
    return dense.backward_from(result.stats, job, dense_blocks(Variant.of(job)), grad)


def _screen_pays(job: Job, density: float, probed: bool) -> bool:
    """Compare the engines' costs on an H100, in units of one dense product."""
    # Per-token results must not depend on whether gradients are wanted.
    head, sums = job.head, job.needs.hidden + job.needs.head if job.objective.scalar else 1
    millisecond = _MULTIPLY_ADDS_PER_MS / (job.count * head.vocab * head.dim)
    probe = 260 / job.count + 0.15 * millisecond
    int8 = 0.44 + 180 / head.dim + (240 + 500 * sums) / job.count  # with the other passes over the head
    exact = 1.4 * 4096 / head.vocab + density * (0.5 + 2.8 * sums)
    # Until it has run, the probe counts twice, since it may advise against the screen.
    device_cost = int8 + exact + 0.35 * millisecond + (0 if probed else 2 * probe)
    host_cost = (2.0 + 0.55 * sums) * millisecond
    return max(device_cost, host_cost) < 1.1 + 350 / head.dim + sums
