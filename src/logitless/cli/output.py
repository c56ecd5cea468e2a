"""What the commands print in common."""

import json
import platform
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import torch


def environment(device: torch.device) -> dict[str, str]:
    """The device, and the versions of the installed packages that bear on results."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    found = {"device": name, "python": platform.python_version()}
    for package in (
        "logitless",
        "torch",
        "triton",
        "transformers",
        "liger-kernel",
        "cut-cross-entropy",
        "trl",
        "flashinfer-python",
        "dflash",
    ):
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


def print_environment(device: torch.device) -> None:
    print(", ".join(f"{key} {value}" for key, value in environment(device).items()))


def print_json(device: torch.device, settings: dict[str, Any], results: Any) -> None:
    print(
        json.dumps({"environment": environment(device), "settings": settings, "results": results}, indent=1)
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
