"""Recording a function's launches as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from threading import RLock
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from logitless.kernels.support import on_device

T = TypeVar("T")
aten = torch.ops.aten

RECORDING = RLock()  # one capture at a time in a process
_POOLS_BETWEEN_SWEEPS = 16
_new_pools = count(1)


class CaptureError(Exception):
    """The function cannot be recorded. Nothing ran, and the device is in order."""


@contextmanager
def decoding_mode(device: torch.device) -> Iterator[None]:
    """Buffers outlive a call, so they must not depend on the caller's inference mode or autocast."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        on_device(device),
    ):
        yield


@dataclass(eq=False)
class Replay(Generic[T]):
    """Every call overwrites, and returns, the same result."""

    graph: torch.cuda.CUDAGraph
    result: T

    def __call__(self) -> T:
        self.graph.replay()
        return self.result


def capture(function: Callable[[], T], sibling: Replay[Any] | None) -> Replay[T]:
    """Record a function that has run before. It shares memory with `sibling`, whose result it may spoil."""
    pool = None if sibling is None else sibling.graph.pool()
    if pool is None and next(_new_pools) % _POOLS_BETWEEN_SWEEPS == 0:
        _sweep()  # or every graph that was ever dropped would keep its pool reserved
    for _ in range(2):
        try:
            return _capture(function, pool)
        except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
            if "out of memory" not in str(error):  # streams and graphs take theirs from the driver
                raise
        _sweep()  # recording cannot reclaim what training has left in the allocator's cache
    raise CaptureError("there is too little free memory to record a graph")


def _sweep() -> None:
    with RECORDING:
        torch.cuda.empty_cache()


def _capture(function: Callable[[], T], pool: Any) -> Replay[T]:
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
    with RECORDING, _no_collection(), torch.cuda.stream(_recording_stream(torch.cuda.current_device())):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            with _NoWaiting():
                result = function()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(str(error).partition("\n")[0]) from error
        finally:
            graph.capture_end()
    return Replay(graph, result)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an old graph would spoil the one being recorded."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def alongside(function: Callable[[], object], device: torch.device) -> Iterator[None]:
    """Call `function` before the block, or, in a graph, on a branch beside it. They must be independent."""
    branch = _recording_stream(torch.cuda.current_device(), priority=-1) if device.type == "cuda" else None
    if branch is None or not torch.cuda.is_current_stream_capturing():
        function()
        yield
        return
    branch.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(branch):
            function()
        yield
    finally:
        torch.cuda.current_stream().wait_stream(branch)


@cache
def _recording_stream(device: int, priority: int = 0) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream. One first made inside a graph would pin its pool for good."""
    stream = torch.cuda.Stream(device, priority)
    with torch.cuda.stream(stream):
        square = torch.zeros(16, 16, device=device)
        torch.addmm(square[0], square, square @ square)
    return stream


class _NoWaiting(TorchDispatchMode):
    """Refuses a wait before CUDA can, whose own refusal breaks the process's random generator."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _waits(op, args):
            raise RuntimeError(f"`{op.overloadpacket.__name__}` waits for the device")
        return op(*args, **(kwargs or {}))


def _waits(op: Any, args: Any) -> bool:
    if op in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    reads = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
    return reads and isinstance(args[0], Tensor) and args[0].is_cuda
