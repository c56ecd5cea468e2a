"""Counts the tokens on which a packed head and the full head differ, over a real model's hidden states.

python benchmarks/token_parity.py [--model NAME] [--text FILE] [--states 100000]
"""

import argparse
from pathlib import Path

import torch

from logitless import PackedHead, sample
from logitless.bench import heads
from logitless.bench.text import read_text
from logitless.cli.options import DEFAULT_MODEL
from logitless.cli.output import print_environment, print_table

FILTERS = {
    "greedy": {"temperature": 0},
    "temperature 0.8": {"temperature": 0.8},
    "top-k 50, top-p 0.95": {"top_k": 50, "top_p": 0.95},
    "min-p 0.05": {"min_p": 0.05},
}
ROWS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--states", type=int, default=100_000)
    args, device = parser.parse_args(), torch.device("cuda", 0)
    print_environment(device)
    hidden, weight, _, bias = heads.capture(args.model, read_text(args.text), args.states, device).to(
        device, torch.bfloat16
    )
    packed = [PackedHead(weight, bits=bits, bias=bias, like=hidden[:256]) for bits in (6, 8)]
    counts = torch.zeros(len(FILTERS), 4, dtype=torch.int64, device=device)
    wide = weight.double()
    for step, rows in enumerate(hidden.split(ROWS)):
        exact, truth = (
            packed[0].logits(rows),
            torch.nn.functional.linear(rows.double(), wide, bias if bias is None else bias.double()),
        )
        others = truth.float(), torch.nn.functional.linear(rows, weight, bias)
        for tally, filters in zip(counts, FILTERS.values(), strict=True):
            options = filters | {"seed": 0, "step": step}
            full, true, stock = (sample(logits, **options).tokens for logits in (exact, *others))
            six, eight = (head.sample(rows, **options).tokens for head in packed)
            tally += torch.stack([six != full, eight != full, full != true, stock != true]).sum(1)
    assert [head.bits for head in packed] == [6, 8]
    print(f"{len(hidden):,} hidden states, {len(hidden.unique(dim=0)):,} distinct")
    header = ("", "6 bits vs full", "8 bits vs full", "full vs float64", "stock bfloat16 vs float64")
    print_table(header, [[name, *map(str, row)] for name, row in zip(FILTERS, counts.tolist(), strict=True)])


if __name__ == "__main__":
    main()
