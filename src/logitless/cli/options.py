"""Arguments that several commands take."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import torch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def at_least(least: float, kind: type = int, *, most: float | None = None) -> Callable[[str], Any]:
    """An argument's type: a finite number in this range."""
    limits = f"{least} or more, and finite" if most is None else f"between {least} and {most}"
    limit = most if most is not None else sys.float_info.max if kind is float else sys.maxsize

    def number(text: str) -> Any:
        if not least <= (value := kind(text)) <= limit:
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    return number


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: cuda if there is a GPU)")


def chosen_device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {name}: {str(error).splitlines()[0]}") from error
