"""Arguments that several benchmarks take."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch

from logitless.bench import heads
from logitless.bench.text import read_text
from logitless.cli.loading import load_tokenizer, loading, readable
from logitless.cli.options import DEFAULT_MODEL, add_device, at_least

_DEFAULT_TOKENS = {"cuda": 8192}
_FEW_TOKENS = 1024


def add_timing(op: argparse.ArgumentParser) -> None:
    add = op.add_argument
    add("--seconds", type=at_least(0, float), default=1.0, help="to spend on each (default: %(default)s)")
    add("--json", action="store_true")
    add_device(op)


def add_head(op: argparse.ArgumentParser) -> None:
    source = op.add_mutually_exclusive_group().add_argument
    source("--model", default=DEFAULT_MODEL, help="capture this model's head (default: %(default)s)")
    source("--head", type=Path, metavar="FILE", help="read a head that --save-head wrote")
    source("--flat", action="store_true", help="random weights, whose softmax is flat; needs --shape")
    add = op.add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text to capture on (default: text from Python)")
    add("--save-head", type=Path, metavar="FILE", help="write the captured head, as safetensors")
    add("--shape", type=shape, nargs="+", metavar="TOKENSxDIMxVOCAB", help="lift the head to these shapes")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")


def chosen_heads(args: argparse.Namespace, device: torch.device) -> Iterator[tuple[heads.Sample, str]]:
    """A sample for each shape that `add_head` read, and whether it is "flat", "real" or "lifted"."""
    if args.flat and not args.shape:
        raise ValueError("--flat needs --shape")
    real, dtype = None if args.flat else _real_head(args, device), getattr(torch, args.dtype)
    for sizes in cast(list[Any], args.shape or [None]):
        if real is None:
            yield heads.flat(*sizes, device=device).to(device, dtype), "flat"
        else:
            sample = (heads.lift(real, *sizes) if sizes else real).to(device, dtype)
            yield sample, "real" if sample.weight.shape == real.weight.shape else "lifted"


def shape(text: str) -> tuple[int, ...]:
    sizes = text.lower().replace("\N{MULTIPLICATION SIGN}", "x").split("x")
    if len(sizes) != 3 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not three sizes, such as 8192x2048x152064")
    return tuple(map(int, sizes))


def _real_head(args: argparse.Namespace, device: torch.device) -> heads.Sample:
    if args.head:
        sample = heads.load(args.head)
    else:
        text = read_text(args.text)
        load_tokenizer(args.model)  # refuses what no command loads
        usual = _DEFAULT_TOKENS.get(device.type, _FEW_TOKENS)
        tokens = max(sizes[0] for sizes in args.shape) if args.shape else usual
        with readable(args.model) as source, loading(f"the head of {args.model}"):
            sample = heads.capture(source, text, min(max(tokens, 64), 8192), device)
    if args.save_head:
        heads.save(sample, args.save_head)
    return sample.to(device, torch.float32)
