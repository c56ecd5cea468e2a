"""Record what an unquantized drafter computes on the target's own text, for `check` to compare with."""

import argparse
from pathlib import Path

import torch

from logitless.bench.text import read_text
from logitless.cli.dflash.options import DRAFTER_HELP, add_count, check_positions, load_pair, prompts_from
from logitless.cli.loading import load_tokenizer
from logitless.cli.options import add_device, chosen_device
from logitless.dflash.recording import record_kit
from logitless.dflash.storage import open_drafter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("drafter", metavar="DRAFTER", help=DRAFTER_HELP)
    add("--out", type=Path, default=Path("kit"), metavar="FOLDER", help="(default: %(default)s)")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text for prompts (default: text from Python)")
    add_count(parser, "--windows", 8, "texts to record")
    add_count(parser, "--prompt-tokens", 32, "tokens of the text that open each", least=2)
    add_count(parser, "--new-tokens", 224, "tokens that the target adds, greedily", least=2)
    add_count(parser, "--seed", 0, "of the choice of prompts", least=0)
    add("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="(default: %(default)s)")
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    device, text, stored = chosen_device(args.device), read_text(args.text), open_drafter(args.drafter)
    check_positions(args.target, args.prompt_tokens + args.new_tokens, "--prompt-tokens and --new-tokens")
    prompts = prompts_from(text, load_tokenizer(args.target), args.windows, args.prompt_tokens, args.seed)
    model, drafter = load_pair(args.target, stored, getattr(torch, args.dtype), device)
    kit = record_kit(args.out, drafter, model, model.continued(prompts.to(device), args.new_tokens, 0.0))
    print(f"Wrote {args.out}: {len(kit.windows)} windows, {sum(map(kit.anchors, kit.windows))} anchors")
    return 0
