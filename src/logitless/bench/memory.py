"""Peak tensor memory of a call."""

import os
from collections.abc import Callable
from itertools import accumulate

import torch
from torch.autograd import profiler


def peak_bytes(fn: Callable[[], object], device: torch.device) -> int:
    """The most bytes that tensors held on `device` while `fn` ran, above the level at its start.

    On a CPU, freeing a tensor that was made before the call does not lower the level.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        fn()
        return torch.cuda.max_memory_allocated(device) - start
    if device.type != "cpu":
        raise ValueError(f"memory can be measured on cpu and cuda, not on {device.type}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints when it starts and stops
    with profiler.profile(profile_memory=True) as profile:
        fn()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in changes), initial=0))
