"""Choosing an engine. The choice depends on shapes and values, never on a clock."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logitless.kernels.tiles import tiles_for
from logitless.loss import dense, portable
from logitless.loss.job import STAT_COLUMNS, Backward, Gradients, Job
from logitless.loss.record import announce
from logitless.loss.selftest import Variant, obstacle

METHODS = ("auto", "dense", "screened")
_SCREEN_WORKSPACE = 256 * 2**20
# Multiply-adds in one product, from which waiting for the device to count the ignored tokens pays.
_WORTH_A_SYNC = 2**37


def forward(job: Job, method: str) -> tuple[Tensor, Backward]:
    job = _without_ignored(job, method)
    if job.count == 0:
        return job.per_token(STAT_COLUMNS, torch.float32), _zero_gradients
    active = job.active
    stats, backward = (method != "dense" and _screened(job, method == "screened")) or _dense(
        job, announced=True
    )
    return stats, lambda job, grad: backward(job._replace(active=active), grad)


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Where engines run: Triton launches on the current device, and autocast would narrow their sums."""
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        torch.autocast(device.type, enabled=False)
        if torch.is_autocast_enabled(device.type)
        else nullcontext(),
    ):
        yield


def _capturing(job: Job) -> bool:
    return job.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _without_ignored(job: Job, method: str) -> Job:
    """Check the labels and list the tokens that count, unless the wait would cost more than it saves."""
    labels, vocab = job.tokens.labels, job.head.vocab
    small = job.count * vocab * job.head.dim < _WORTH_A_SYNC and method != "screened"
    if job.count == 0 or (labels.is_cuda and (small or _capturing(job))):
        return job
    counted = labels != job.tokens.ignore_index
    count, lowest, highest = torch.stack([counted.sum(), *(labels * counted).aminmax()]).tolist()
    if lowest < 0 or highest >= vocab:
        raise ValueError(
            f"label {lowest if lowest < 0 else highest} is outside the vocabulary of {vocab} entries, "
            f"and is not ignore_index ({job.tokens.ignore_index})"
        )
    if count == len(labels):
        return job
    return job._replace(active=counted.argsort(descending=True, stable=True)[:count])


def _zero_gradients(job: Job, grad: Tensor) -> Gradients:
    inputs = (job.tokens.hidden, job.head.weight, job.head.bias)
    return Gradients(
        *(
            torch.zeros_like(x) if need and x is not None else None
            for x, need in zip(inputs, job.needs, strict=True)
        )
    )


def _dense(job: Job, announced: bool) -> tuple[Tensor, Backward]:
    blocks: dense.Blocks = portable
    if obstacle("dense", Variant.of(job)) is None:
        from logitless.loss import dense_kernels

        blocks = dense_kernels
    if announced:
        announce(blocks.NAME)
    return dense.forward(job, blocks)


def _screened(job: Job, forced: bool) -> tuple[Tensor, Backward] | None:
    head = job.head
    if head.weight.dtype != torch.bfloat16 or job.entry_weights is not None or head.vocab < 1024:
        return None
    if not (forced or _screen_pays(job, density=min(1, 5000 / head.vocab))) or _capturing(job):
        return None
    if not (forced or tiles_for(job.device).fast_int8) or obstacle("screened", Variant.of(job)) is not None:
        return None
    from logitless.loss.screened import engine, probe, screen

    workspace = job.workspace or max(
        _SCREEN_WORKSPACE, screen.table_bytes(job) + _SCREEN_WORKSPACE // 2 + 400 * len(job.tokens.labels)
    )
    room = engine.room_for(job, workspace)
    if room < 3072 * head.dim or workspace < 96 * head.vocab:
        return None
    active = torch.arange(job.count, device=job.device) if job.active is None else job.active
    found = probe.probe(job, active)
    density = found.density.item()
    if not (density >= 0 if forced else _screen_pays(job, density)):
        return None
    result = engine.forward(job, active, found, room, forced)
    if result is None:
        return None
    announce("screened")
    return result[0], partial(_screened_backward, [result[1]])


def _screened_backward(attempts: list[Any], job: Job, grad: Tensor) -> Gradients:
    # Popped, so that the tables are freed before the dense engine takes its memory.
    return attempts.pop()(job, grad) or _dense(job, announced=False)[1](job, grad)


def _screen_pays(job: Job, density: float) -> bool:
    """Compare the engines' costs on an H100, in units of one dense product."""
    head, sums = job.head, job.needs.hidden + job.needs.head
    launches = 2**39 / (job.count * head.vocab * head.dim) * (0.5 + 0.25 * sums)
    exact = 1.4 * 4096 / head.vocab + density * (0.5 + 2.8 * sums)
    return 0.65 + 350 / head.dim + exact + launches < 1.1 + 150 / head.dim + sums
