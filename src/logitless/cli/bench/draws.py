"""Time draws from logits and from a packed head."""

import argparse
from typing import Any

import torch

from logitless.bench import draws
from logitless.cli.bench.options import add_head, add_timing, chosen_heads
from logitless.cli.options import chosen_device
from logitless.cli.output import print_environment, print_json, print_table

_PEERS = ("flashinfer", "transformers")


def add_ops(ops: Any) -> None:
    logits = ops.add_parser("sample", help="sample, from float32 logits")
    logits.set_defaults(bench=_bench, packed=False, rows=[1, 16, 64, 256])
    logits.add_argument("--peers", nargs="*", choices=_PEERS, default=_PEERS)
    packed = ops.add_parser("packed-head", help="PackedHead.sample, from hidden states")
    packed.set_defaults(bench=_bench, packed=True, rows=[1, 16, 64])
    packed.add_argument("--bits", type=int, choices=[6, 8, 16], help="(default: the head's own choice)")
    for op in (logits, packed):
        add_head(op)
        op.add_argument("--rows", type=int, nargs="+", help="rows a call, drawn from the head's tokens")
        add_timing(op)


def _bench(args: argparse.Namespace) -> int:
    if min(args.rows) < 1:
        raise ValueError("--rows must be at least 1")
    device, results = chosen_device(args.device), []
    if not args.json:
        print_environment(device)
    for head, inputs in chosen_heads(args, device):
        order = torch.randperm(len(head.hidden), generator=torch.Generator().manual_seed(0))
        like, table = head.hidden[order[-256:]], []
        for rows in args.rows:
            own = head._replace(hidden=head.hidden[order[torch.arange(rows * draws.BATCHES) % len(order)]])
            for name, filters in draws.FILTERS.items():
                if args.packed:
                    found = draws.from_hidden(own, like, filters, args.bits, args.seconds)
                else:
                    found = draws.from_logits(own, filters, args.peers, args.seconds)
                case = {"shape": [rows, *head.weight.T.shape], "inputs": inputs, "filter": name}
                results.append(case | {"rows": [row._asdict() for row in found]})
                table += [_cells(rows, name, row, found[0]) for row in found]
        if not args.json:
            print(f"\n{'x'.join(map(str, head.weight.T.shape))}, {args.dtype}, {inputs} head")
            print_table(("rows", "filter", "", "us", "x ours", "us without a graph"), table)
    if args.json:
        print_json(device, {"dtype": args.dtype}, results)
    return 0


def _cells(rows: int, filter_name: str, row: draws.Row, ours: draws.Row) -> list[str]:
    eager = "-" if row.eager_us is None else f"{row.eager_us:.0f}"
    return [str(rows), filter_name, row.name, f"{row.us:.1f}", f"{row.us / ours.us:.2f}", eager]
