"""The one timing harness."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

_ROUNDS = 5


def median_ms(
    runs: Mapping[str, Callable[[], object]], device: torch.device, seconds: float
) -> dict[str, float]:
    """Wall time a call, spending about `seconds` on each of `runs`. Each must have been called once."""
    calls = {
        name: max(1, round(1e3 * seconds / _ROUNDS / elapsed_ms(run, device))) for name, run in runs.items()
    }
    return in_turns({name: partial(elapsed_ms, run, device, calls[name]) for name, run in runs.items()})


def in_turns(measures: Mapping[str, Callable[[], float]], rounds: int = _ROUNDS) -> dict[str, float]:
    """The median of each. They take turns, so that a drifting clock speed affects them alike."""
    turns = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in measures}


def elapsed_ms(run: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Wall time a call, host work included."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize(device)
    return 1e3 * (time.perf_counter() - start) / calls


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
