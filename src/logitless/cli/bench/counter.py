"""Measure counter weights beside dense ones under fused AdamW."""

import argparse
from typing import Any

from logitless.cli.bench.options import add_timing
from logitless.cli.options import chosen_device
from logitless.cli.output import print_environment, print_json, print_table

_PARTS = ("update", "step", "memory")
_SIZES = {  # each with its default on a GPU and on a CPU
    "tokens": (8192, 256),
    "experts": (32, 8),
    "dim": (1536, 192),
    "hidden": (2048, 256),
    "top_k": (2, 2),
    "layers": (8, 8),
}


def add_ops(ops: Any) -> None:
    op = ops.add_parser("counter", help="the counter update, an expert layer's step and a stack's memory")
    op.set_defaults(bench=_bench)
    op.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    for name, (on_gpu, on_cpu) in _SIZES.items():
        op.add_argument(
            f"--{name.replace('_', '-')}", type=int, help=f"(default: {on_gpu}; on a CPU, {on_cpu})"
        )
    op.add_argument("--graph", action="store_true", help="replay each step as a CUDA graph")
    add_timing(op)


def _bench(args: argparse.Namespace) -> int:
    from logitless.bench import counter

    device = chosen_device(args.device)
    given = {name: getattr(args, name) for name in _SIZES}
    settings = {
        name: _SIZES[name][device.type == "cpu"] if size is None else size for name, size in given.items()
    }
    *others, layers = settings.values()
    sizes = counter.Sizes(*others)
    if min(settings.values()) < 1 or sizes.top_k > sizes.experts:
        raise ValueError("every size must be at least 1, and --top-k at most --experts")
    if (sizes.dim % 8 or sizes.hidden % 8) and set(args.only) != {"update"}:
        raise ValueError("the baseline's grouped products need --dim and --hidden to be multiples of 8")

    if args.graph and device.type != "cuda":
        raise ValueError("--graph needs a CUDA device")

    stack = (sizes.experts, 2 * sizes.hidden, sizes.dim)
    layer = "{1} experts of {2}x{3}, top {4}, {0} tokens".format(*sizes)
    parts = {
        "update": (
            f"update of {'x'.join(map(str, stack))}",
            "ms",
            lambda: counter.update_ms(stack, device, args.seconds),
        ),
        "step": (f"step of {layer}", "ms", lambda: counter.step_ms(sizes, device, args.seconds, args.graph)),
        "memory": (
            f"peak of {layers} layers of {layer}",
            "MiB",
            lambda: counter.peak_mib(sizes, layers, device),
        ),
    }
    if not args.json:
        print_environment(device)
    results = {}
    for part in args.only:
        title, unit, measure = parts[part]
        found = results[part] = measure()
        if not args.json:
            ours, digits = next(iter(found.values())), 3 if unit == "ms" else 0
            print()
            rows = [(name, f"{value:.{digits}f}", f"{value / ours:.2f}") for name, value in found.items()]
            print_table((title, unit, "x ours"), rows)
    if args.json:
        print_json(device, settings, results)
    return 0
