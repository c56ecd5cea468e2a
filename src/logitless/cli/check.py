"""Run every self-test on this machine."""

import argparse
from collections.abc import Iterator
from importlib import import_module

import torch

from logitless.cli.options import add_device, chosen_device
from logitless.cli.output import print_environment, print_table
from logitless.kernels.support import unsupported
from logitless.verify.selftest import Check, run_isolated

# Each has a `checks(device)`. The second group needs Triton even to list its tests.
_ANYWHERE = ("loss.selftest", "sampling.selftest", "sampling.denoising.selftest", "sampling.canvas_selftest")
_WITH_TRITON = (
    "decode.stack.selftest",
    "dflash.fused_selftest",
    "dflash.choice_selftest",
    "dflash.speculation_selftest",
    "counter.selftest",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    print_environment(device)
    rows = [_row(check, device) for check in _checks(device)]
    print_table(("op", "path", "dtype", "options", "error", "stock's error", "verdict"), rows)
    print("Each row shows the output closest to its bound, as a relative error against its reference.")
    return int(any(row[-1].startswith("FAIL") for row in rows))


def _checks(device: torch.device) -> Iterator[Check]:
    for module in _ANYWHERE if unsupported(device) else _ANYWHERE + _WITH_TRITON:
        yield from import_module(f"logitless.{module}").checks(device)


def _row(check: Check, device: torch.device) -> list[str]:
    op, path, dtype, options, test = check
    cells = [op, path, str(dtype).removeprefix("torch."), options]
    if path != "portable" and (reason := unsupported(device)):
        return [*cells, "-", "-", f"skipped: {reason}"]
    try:
        comparisons = run_isolated(test)
    except Exception as error:
        return [*cells, "-", "-", f"FAIL: {type(error).__name__}: {' '.join(str(error).split())[-200:]}"]
    name, worst = max(
        comparisons.items(), key=lambda item: (not item[1].passed, item[1].error / (item[1].bound or 1))
    )
    return [
        *cells,
        f"{worst.error:.1e}",
        f"{worst.stock_error:.1e}",
        "pass" if worst.passed else f"FAIL: {name}",
    ]
