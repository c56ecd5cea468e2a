"""Time an op beside the bare products and the installed peers."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch

from logitless.bench import heads, peers, tasks
from logitless.bench.measure import Row, measure
from logitless.bench.text import read_text
from logitless.cli.options import DEFAULT_MODEL, add_device, chosen_device
from logitless.cli.output import environment, print_environment, print_table
from logitless.loss.dispatch import METHODS

_DEFAULT_TOKENS = {"cuda": 8192}
_FEW_TOKENS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ops = parser.add_subparsers(required=True, metavar="OP")
    loss = _add_op(ops.add_parser("loss", help="linear_cross_entropy"), tasks.loss, "method")
    log_probs = _add_op(
        ops.add_parser("log-probs", help="linear_log_probs with entropy"),
        tasks.log_probs,
        "method",
        "entropy_weight",
    )
    for op in (loss, log_probs):
        op.add_argument("--ignore", type=_share, metavar="SHARE", help="ignore this share of the labels")
        op.add_argument("--method", choices=METHODS, default="auto")
    log_probs.add_argument(
        "--entropy-weight", type=float, default=0.0, help="(default: entropy is only read)"
    )
    log_probs.add_argument("--no-entropy", dest="entropy_weight", action="store_const", const=None)
    divergence = _add_op(
        ops.add_parser("divergence", help="linear_divergence"), tasks.divergence, "beta", "reduction"
    )
    divergence.add_argument("--beta", type=float, default=0.0)
    divergence.add_argument("--reduction", choices=["none", "mean"], default="none")


def _add_op(
    op: argparse.ArgumentParser, task: Callable[..., tasks.Task], *own: str
) -> argparse.ArgumentParser:
    op.set_defaults(task=task, options=("softcap", "workspace_mib", *own), ignore=0.0)
    source = op.add_mutually_exclusive_group().add_argument
    source("--model", default=DEFAULT_MODEL, help="capture this model's head (default: %(default)s)")
    source("--head", type=Path, metavar="FILE", help="read a head that --save-head wrote")
    source("--flat", action="store_true", help="random weights, whose softmax is flat; needs --shape")
    add = op.add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text to capture on (default: text from Python)")
    add("--save-head", type=Path, metavar="FILE", help="write the captured head, as safetensors")
    add("--shape", type=_shape, nargs="+", metavar="TOKENSxDIMxVOCAB", help="lift the head to these shapes")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    only = op.add_mutually_exclusive_group().add_argument
    only("--frozen", action="store_true", help="no gradient for the head")
    only("--no-grad", action="store_true", help="forward alone")
    add("--softcap", type=float)
    add("--workspace-mib", type=float)
    add("--peers", nargs="*", choices=peers.NAMES, help="(default: all; on a CPU, all but compile)")
    add("--seconds", type=float, default=1.0, help="time to spend on each (default: %(default)s)")
    add("--json", action="store_true")
    add_device(op)
    return op


def run(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    if args.flat and not args.shape:
        raise ValueError("--flat needs --shape")
    real = None if args.flat else _real_head(args, device)
    names = args.peers
    if names is None:
        names = [name for name in peers.NAMES if name != "compile" or device.type == "cuda"]
    options = {name: getattr(args, name) for name in args.options}
    gradients = 0 if args.no_grad else 1 if args.frozen else 2
    state = ("forward alone", "frozen", "trained")[gradients]
    if not args.json:
        print_environment(device)
    results, shapes = [], cast(list[Any], args.shape or [None])
    for shape in shapes:
        sample = (
            heads.flat(*shape, device=device) if real is None else heads.lift(real, *shape) if shape else real
        )
        sample = _ignoring(sample.to(device, getattr(torch, args.dtype)), args.ignore)
        rows = measure(args.task(sample, **options), sample, gradients, names, args.seconds)
        inputs = "flat" if real is None else "real" if sample.weight.shape == real.weight.shape else "lifted"
        sizes = [*sample.hidden.shape, len(sample.weight)]
        results.append({"shape": sizes, "inputs": inputs, "rows": [row._asdict() for row in rows]})
        if not args.json:
            print(f"\n{'x'.join(map(str, sizes))}, {args.dtype}, {inputs} head, {state}")
            _print_rows(rows)
    if args.json:
        settings = options | {
            "dtype": args.dtype,
            "frozen": args.frozen,
            "no_grad": args.no_grad,
            "ignore": args.ignore,
        }
        print(
            json.dumps(
                {"environment": environment(device), "settings": settings, "results": results}, indent=1
            )
        )
    return 0


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.lower().replace("\N{MULTIPLICATION SIGN}", "x").split("x")
    if len(sizes) != 3 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not TOKENSxDIMxVOCAB, such as 8192x2048x152064")
    return tuple(map(int, sizes))


def _share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 0 and below 1")
    return float(text)


def _real_head(args: argparse.Namespace, device: torch.device) -> heads.Sample:
    if args.head:
        sample = heads.load(args.head)
    else:
        tokens = (
            max(shape[0] for shape in args.shape)
            if args.shape
            else _DEFAULT_TOKENS.get(device.type, _FEW_TOKENS)
        )
        sample = heads.capture(args.model, read_text(args.text), min(tokens, 8192), device)
    if args.save_head:
        heads.save(sample, args.save_head)
    return sample.to(device, torch.float32)


def _ignoring(sample: heads.Sample, share: float) -> heads.Sample:
    """Ignore the start of every 256 tokens, as prompts are."""
    position = torch.arange(len(sample.labels), device=sample.labels.device) % 256
    return sample._replace(labels=sample.labels.masked_fill(position < share * 256, -100))


def _print_rows(rows: list[Row]) -> None:
    def cell(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    ours = rows[0].ms
    assert ours is not None
    table = [
        [
            *(row.name, cell(row.ms, ".3f"), cell(row.ms and row.ms / ours, ".2f"), cell(row.mib, ".0f")),
            *(cell(row.hidden_error, ".2%"), cell(row.weight_error, ".2%"), row.note),
        ]
        for row in rows
    ]
    print_table(("", "ms", "x ours", "MiB beyond gradients", "hidden error", "weight error", ""), table)
