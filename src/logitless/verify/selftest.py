"""The gate in front of every Triton path: it serves only after agreeing with its reference."""

import threading
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch

from logitless.kernels.support import on_device
from logitless.verify.rule import Comparison

Results = dict[str, Comparison]
Test = Callable[[], Results]
Check = tuple[str, str, torch.dtype, str, Test]  # op, path, dtype, options and test, for `logitless check`

_T = TypeVar("_T")

_obstacles: dict[Hashable, str | None] = {}
_warned: set[str] = set()
_lock = threading.RLock()


def run_isolated(test: Test) -> Results:
    """Run a test free of the caller's grad mode, autocast, saved-tensor hooks and tracing.

    All of those belong to a thread. Its backward stays on it too, as the caller may be autograd's own.
    """

    def run() -> Results:
        with torch.autograd.set_multithreading_enabled(False):
            return test()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def rehearsed(run: Callable[[], _T], device: torch.device) -> _T:
    """Call `run` on this device, once its kernels have compiled side by side."""
    from logitless.kernels.launch import rehearsing

    with on_device(device):
        with rehearsing():
            run()
        return run()


def first_use(
    test: Callable[[str, Any], Results], path: str, variant: Hashable, device: torch.device
) -> str | None:
    """Why a path must not serve, or None. `test(path, variant)` runs once."""
    key = (test, path, variant)
    if key in _obstacles:
        return _obstacles[key]
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "a self-test cannot run while a CUDA graph is being captured"
    with _lock:
        if key not in _obstacles:
            reason = _obstacles[key] = _failure(partial(test, path, variant))
            if reason is not None and reason not in _warned:
                _warned.add(reason)
                warnings.warn(f"logitless: the {path} Triton path is off: {reason}", stacklevel=2)
        return _obstacles[key]


def _failure(test: Test) -> str | None:
    try:
        comparisons = run_isolated(test)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels, so the next call tries again
    except Exception as error:
        return f"its self-test raised {type(error).__name__}: {error}"
    for name, comparison in comparisons.items():
        if not comparison.passed:
            return (
                f"its self-test found the {name} off by {comparison.error:.2g} "
                f"(allowed {comparison.bound:.2g}), "
                f"and by {comparison.worst_row:.2g} in the worst row (allowed {comparison.row_bound:.2g})"
            )
    return None
