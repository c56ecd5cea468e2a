"""Pack a drafter into an 8- or 4-bit sidecar for its target."""

import argparse
from pathlib import Path

import torch

from logitless.cli.dflash.options import DRAFTER_HELP, load_pair
from logitless.cli.options import add_device, chosen_device
from logitless.dflash.storage import SIDECAR_NAME, check_replaceable, open_drafter, packed, save_sidecar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("drafter", metavar="DRAFTER", help=DRAFTER_HELP)
    add("--bits", type=int, choices=(8, 4), default=8, help="(default: %(default)s)")
    add("--out", type=Path, metavar="FILE", help=f"(default: {SIDECAR_NAME} in the target's folder)")
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    device, path = chosen_device(args.device), args.out or Path(args.target)
    if path.is_dir():
        path /= SIDECAR_NAME
    elif not args.out:
        raise ValueError(f"{args.target} is not a local folder, so say where the sidecar goes with --out")
    check_replaceable(path)
    stored = open_drafter(args.drafter)
    model, drafter = load_pair(args.target, stored, "auto", torch.device("cpu"))
    save_sidecar(packed(drafter.to(device), model.target, args.bits), path)
    before, after = (file.stat().st_size / 1e6 for file in (stored.header.path, path))
    print(f"Wrote {path}: {after:,.1f} MB, from {before:,.1f} MB")
    return 0
