"""The one timing harness."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_ROUNDS = 5


def median_ms(
    runs: Mapping[str, Callable[[], object]], device: torch.device, seconds: float
) -> dict[str, float]:
    """Wall time a call, host work included, spending about `seconds` on each of `runs`.

    The runs take turns, so that a drifting clock speed affects them alike. Each must have been called once.
    """

    def timed(run: Callable[[], object], calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            run()
        synchronize(device)
        return (time.perf_counter() - start) / calls

    calls = {name: max(1, round(seconds / _ROUNDS / timed(run, 1))) for name, run in runs.items()}
    rounds = [{name: timed(run, calls[name]) for name, run in runs.items()} for _ in range(_ROUNDS)]
    return {name: 1e3 * statistics.median(times[name] for times in rounds) for name in runs}


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
