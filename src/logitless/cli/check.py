"""Run every self-test on this machine."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch

from logitless.cli.options import add_device, chosen_device
from logitless.cli.output import print_environment, print_table
from logitless.head import DTYPES
from logitless.kernels.support import unsupported
from logitless.loss.selftest import Variant, self_test
from logitless.verify.selftest import run_isolated


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    print_environment(device)
    rows = [_row(path, variant) for path, variant in _loss_paths(device)]
    print_table(("op", "path", "dtype", "options", "error", "stock's error", "verdict"), rows)
    print("Each row shows the output closest to its bound, as a relative error against float64.")
    return int(any(row[-1].startswith("FAIL") for row in rows))


def _loss_paths(device: torch.device) -> Iterator[tuple[str, Variant]]:
    for path, dtypes in (("portable", DTYPES), ("dense", DTYPES[:2]), ("screened", DTYPES[:1])):
        general = path != "screened"
        for dtype in dtypes:
            yield path, Variant(device, dtype)
            yield path, Variant(device, dtype, dtype, capped=True, smoothed=general, low_rank=general)
            yield path, Variant(device, dtype, entropy=True, argmax=True)
            for beta in (0.0, 0.5, 1.0) if general else ():
                yield path, Variant(device, dtype, beta=beta)


def _row(path: str, variant: Variant) -> list[str]:
    options = {
        "bias": variant.bias_dtype,
        "cap": variant.capped,
        "smoothing": variant.smoothed,
        "low rank": variant.low_rank,
        "entropy": variant.entropy,
        f"beta {variant.beta}": variant.beta is not None,
    }
    named = ", ".join(name for name, used in options.items() if used) or "-"
    op = "log_probs" if variant.argmax else "cross_entropy" if variant.beta is None else "divergence"
    cells = [f"linear_{op}", path, str(variant.dtype).removeprefix("torch."), named]
    if path != "portable" and (reason := unsupported(variant.device, variant.dtype)):
        return [*cells, "-", "-", f"skipped: {reason}"]
    try:
        comparisons = run_isolated(partial(self_test, path, variant))
    except Exception as error:
        return [*cells, "-", "-", f"FAIL: {type(error).__name__}: {' '.join(str(error).split())[-200:]}"]
    name, worst = max(
        comparisons.items(), key=lambda item: (not item[1].passed, item[1].error / item[1].bound)
    )
    return [
        *cells,
        f"{worst.error:.1e}",
        f"{worst.stock_error:.1e}",
        "pass" if worst.passed else f"FAIL: {name}",
    ]
