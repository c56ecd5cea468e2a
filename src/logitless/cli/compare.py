"""Fine-tune a model for a few steps, stock and patched, and compare time, memory and loss."""

import argparse
import gc
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.bench.memory import peak_bytes
from logitless.bench.text import read_text
from logitless.cli.loading import load_config, load_model, load_tokenizer
from logitless.cli.options import DEFAULT_MODEL, at_least, chosen_device
from logitless.integrations import patch
from logitless.integrations.taps import position_limit

_MIN_STEPS = 3  # one to warm up, one to time, one to measure memory
_MAX_CHARACTERS_PER_TOKEN = 64  # bounds how much of a large file is tokenized


class Workload(NamedTuple):
    steps: int
    batch_size: int
    length: int
    dtype: torch.dtype


_DEFAULTS = {"cpu": Workload(6, 2, 256, torch.float32), "cuda": Workload(20, 4, 1024, torch.bfloat16)}


class Measurements(NamedTuple):
    losses: list[float]
    step_seconds: float
    peak_bytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def defaults(name: str) -> str:
        on_cpu, on_gpu = (getattr(_DEFAULTS[device], name) for device in ("cpu", "cuda"))
        return f"(default: {on_cpu} on a CPU, {on_gpu} on a GPU)"

    add = parser.add_argument
    add("model", nargs="?", default=DEFAULT_MODEL, help="a Hub name or a local folder (default: %(default)s)")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: text that comes with Python)")
    add("--steps", type=at_least(_MIN_STEPS), help=f"optimizer steps {defaults('steps')}")
    add("--batch-size", type=at_least(1), help=f"sequences in a step {defaults('batch_size')}")
    add("--length", type=at_least(2), help=f"tokens in a sequence {defaults('length')}")
    add("--learning-rate", type=at_least(0, float), default=5e-5, help="for AdamW (default: %(default)s)")
    add("--device", choices=list(_DEFAULTS), help="(default: cuda if there is a GPU)")


def run(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    text = read_text(args.text)
    workload = _workload(args, device)
    batches = _batches(args, text, workload).to(device)

    # Patched first, so that a model that cannot be patched is refused before any training.
    model = load_model(args.model, workload.dtype, device).train()
    report = patch(model)
    if not report:
        raise ValueError(f"{args.model} cannot be patched: {report.left_stock['loss']}")
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(
        f"{args.model} in {str(workload.dtype).removeprefix('torch.')} on {where}: "
        f"{workload.steps} AdamW steps of {workload.batch_size} x {workload.length} tokens",
        flush=True,
    )
    patched = _fine_tune(model, batches, args.learning_rate, "patched")
    del model
    gc.collect()
    model = load_model(args.model, workload.dtype, device).train()
    stock = _fine_tune(model, batches, args.learning_rate, "stock")
    print(f"\n{_tables(stock, patched)}\n\n{report}")
    return 0


def _workload(args: argparse.Namespace, device: torch.device) -> Workload:
    given = {name: value for name in ("steps", "batch_size", "length") if (value := getattr(args, name))}
    workload = _DEFAULTS[device.type]._replace(**given)
    if (limit := position_limit(load_config(args.model))) and limit < workload.length:
        if args.length:
            raise ValueError(f"--length {args.length} is more than the {limit} positions of {args.model}")
        return workload._replace(length=limit)
    return workload


def _batches(args: argparse.Namespace, text: str, workload: Workload) -> Tensor:
    """Token ids as [steps, batch size, length], in a fixed shuffle. A short text is repeated."""
    steps, batch_size, length, _ = workload
    tokenizer = load_tokenizer(args.model)
    text = text[: steps * batch_size * length * _MAX_CHARACTERS_PER_TOKEN]
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if len(tokens) < batch_size * length:
        raise ValueError(
            f"{args.text or 'the default text'} is too short: it has {len(tokens)} tokens and one batch "
            f"takes {batch_size * length}. Give more text, or lower --batch-size or --length"
        )
    sequences = tokens.unfold(0, length, length)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    return sequences[order[torch.arange(steps * batch_size) % len(order)]].view(steps, batch_size, length)


def _fine_tune(model: Any, batches: Tensor, learning_rate: float, title: str) -> Measurements:
    from tqdm import tqdm

    torch.manual_seed(0)  # the same dropout in both runs
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, fused=True)
    losses, seconds, peak = [], [], 0

    def step(tokens: Tensor) -> None:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # also waits for the device

    for number, tokens in enumerate(tqdm(batches, desc=f"{title:>7}", unit="step"), 1):
        if number == len(batches):  # not timed: watching memory slows a CPU
            peak = peak_bytes(partial(step, tokens), tokens.device)
        else:
            start = time.perf_counter()
            step(tokens)
            seconds.append(time.perf_counter() - start)
    return Measurements(losses, statistics.median(seconds[1:]), peak)


def _tables(stock: Measurements, patched: Measurements) -> str:
    def row(*cells: str) -> str:
        return "{:<20}{:>10}{:>10}{:>16}".format(*cells)

    def cost(name: str, theirs: float, ours: float) -> str:
        return row(name, f"{theirs:,.1f}", f"{ours:,.1f}", f"{ours / theirs:.2f}")

    curves = enumerate(zip(stock.losses, patched.losses, strict=True), 1)
    return "\n".join(
        [
            row("", "stock", "patched", "patched / stock"),
            cost("step time (ms)", stock.step_seconds * 1e3, patched.step_seconds * 1e3),
            cost("peak memory (MiB)", stock.peak_bytes / 2**20, patched.peak_bytes / 2**20),
            "Time is the median step. Memory is a step's peak beyond the weights and the optimizer's state.",
            "",
            row("loss at step", "stock", "patched", "difference"),
            *(
                row(str(n), f"{theirs:.4f}", f"{ours:.4f}", f"{ours - theirs:+.4f}")
                for n, (theirs, ours) in curves
            ),
        ]
    )
