"""Time the losses beside the bare products and the installed peers."""

import argparse
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from logitless.bench import heads, peers, tasks
from logitless.bench.chart import draw_chart
from logitless.bench.measure import Row, measure
from logitless.cli.bench.options import add_head, add_timing, chosen_heads
from logitless.cli.options import chosen_device
from logitless.cli.output import environment, print_environment, print_json, print_table
from logitless.loss.dispatch import METHODS


def add_ops(ops: Any) -> None:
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
    op.set_defaults(bench=_bench, task=task, options=("softcap", "workspace_mib", *own), ignore=0.0)
    add_head(op)
    add = op.add_argument
    only = op.add_mutually_exclusive_group().add_argument
    only("--frozen", action="store_true", help="no gradient for the head")
    only("--no-grad", action="store_true", help="forward alone")
    add("--autocast", action="store_true", help="to bfloat16; give --dtype float32 with it")
    add("--softcap", type=float)
    add("--workspace-mib", type=float)
    add(
        "--peers",
        nargs="*",
        choices=peers.NAMES,
        help="(default: all but ours compiled; on a CPU, none compiled)",
    )
    add("--chart", type=Path, metavar="FILE", help="draw the results as .png or .svg; needs matplotlib")
    add_timing(op)
    return op


def _bench(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    names = args.peers
    if names is None:
        left_out = {peers.OURS_COMPILED} if device.type == "cuda" else {peers.OURS_COMPILED, "compile"}
        names = [name for name in peers.NAMES if name not in left_out]
    options = {name: getattr(args, name) for name in args.options}
    gradients = 0 if args.no_grad else 1 if args.frozen else 2
    state = ("forward alone", "frozen", "trained")[gradients]
    if args.chart:
        import_module("matplotlib")  # before the measuring, if it is missing
    if not args.json:
        print_environment(device)
    results, cases = [], {}
    for sample, inputs in chosen_heads(args, device):
        sample = _ignoring(sample, args.ignore)
        rows = measure(args.task(sample, **options), sample, gradients, names, args.seconds, args.autocast)
        sizes = [*sample.hidden.shape, len(sample.weight)]
        results.append({"shape": sizes, "inputs": inputs, "rows": [row._asdict() for row in rows]})
        title = f"{'x'.join(map(str, sizes))}, {args.dtype}, {inputs} head, {state}"
        cases[f"{environment(device)['device']}: {title}"] = rows
        if not args.json:
            print(f"\n{title}")
            _print_rows(rows)
    if args.json:
        settings = options | {
            "dtype": args.dtype,
            "autocast": args.autocast,
            "frozen": args.frozen,
            "no_grad": args.no_grad,
            "ignore": args.ignore,
        }
        print_json(device, settings, results)
    if args.chart:
        draw_chart(cases, args.chart)
    return 0


def _share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 0 and below 1")
    return float(text)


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
