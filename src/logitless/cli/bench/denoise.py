"""Time the denoising step beside its floors and its peers."""

import argparse
import math
from typing import Any

import torch

from logitless.cli.bench.options import add_head, add_timing, chosen_heads
from logitless.cli.options import chosen_device
from logitless.cli.output import print_environment, print_json, print_table

_SOURCES = ("hidden", "logits", "generate")
_PEERS = ("transformers", "compile")
_FORMS = (".3f", ".2f", ".0f", ".3%", ".3%")


def add_ops(ops: Any) -> None:
    op = ops.add_parser("denoise", help="a diffusion model's step: draw, argmax, entropy, soft embeddings")
    op.set_defaults(bench=_bench)
    add_head(op)
    add = op.add_argument
    add("--temperature", type=float, nargs="+", default=[0.4, 0.8], help="(default: %(default)s)")
    add("--softcap", type=float)
    add(
        "--from",
        dest="sources",
        nargs="+",
        choices=_SOURCES,
        default=_SOURCES[:2],
        help="(default: hidden logits; generate runs a thin DiffusionGemma at its own temperatures)",
    )
    add("--peers", nargs="*", choices=_PEERS, help="(default: both; on a CPU, not compile)")
    add_timing(op)


def _bench(args: argparse.Namespace) -> int:
    from logitless.bench import denoising, denoising_model

    if not all(
        0 < value < math.inf for value in (*args.temperature, 1 if args.softcap is None else args.softcap)
    ):
        raise ValueError("--temperature and --softcap must be positive and finite")
    device, results = chosen_device(args.device), []
    peers = _PEERS[: 1 + (device.type == "cuda")] if args.peers is None else args.peers
    if not args.json:
        print_environment(device)
    for head, inputs in chosen_heads(args, device):
        if not args.shape:
            head = head._replace(hidden=head.hidden[: denoising_model.CANVAS])
        sizes = [*head.hidden.shape, len(head.weight)]
        torch.compiler.reset()  # or it would stop compiling after a few shapes
        cases = [
            (x, heat) for x in args.sources for heat in ([None] if x == "generate" else args.temperature)
        ]
        for source, temperature in cases:
            if temperature is None:
                rows = denoising_model.from_generate(head, peers, args.seconds)
            else:
                measure = denoising.from_hidden if source == "hidden" else denoising.from_logits
                rows = measure(head, args.softcap, temperature, peers, args.seconds)
            case = {"shape": sizes, "inputs": inputs, "from": source, "temperature": temperature}
            results.append(case | {"rows": [row._asdict() for row in rows]})
            if not args.json:
                what = f"from {source} at temperature {temperature}" if temperature else "a step of generate"
                print(f"\n{'x'.join(map(str, sizes))}, {args.dtype}, {inputs} head, {what}")
                _print_rows(rows)
    if args.json:
        print_json(device, {"dtype": args.dtype, "softcap": args.softcap}, results)
    return 0


def _print_rows(rows: list[Any]) -> None:
    ours, table = rows[0].ms, []
    for name, ms, *rest in rows:
        values = zip((ms, ms and ours and ms / ours, *rest), _FORMS, strict=True)
        cells = ["-" if value is None else format(value, form) for value, form in values]
        table.append([name, *cells, "out of memory" if ms is None else ""])
    print_table(("", "ms", "x ours", "MiB", "entropy error", "embedding error", ""), table)
