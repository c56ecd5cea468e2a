"""Recording a function's launches as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from threading import RLock
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from logitless.kernels.support import on_device

T = TypeVar("T")
aten = torch.ops.aten

RECORDING = RLock()  # one capture at a time in a process
_INDEXING = aten.index.Tensor, aten.index_put.default, aten.index_put_.default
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


class Recorder:
    """Records graphs into one pool, which outlives dropped ones. Each may spoil another's result."""

    _newest: Replay[Any] | None = None

    def record(self, function: Callable[[], T]) -> Replay[T]:
        replay = self._newest = capture(function, self._newest)
        return replay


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
    with RECORDING, _no_collection(), _own_workspaces(), torch.cuda.stream(_recording_streams().main):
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
    branch = _recording_streams().branch if device.type == "cuda" else None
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


class _Streams(NamedTuple):
    main: torch.cuda.Stream
    branch: torch.cuda.Stream


def _recording_streams() -> _Streams:
    return _streams_of(torch.cuda.current_device())


@cache
def _streams_of(device: int) -> _Streams:
    return _Streams(torch.cuda.Stream(device), torch.cuda.Stream(device, priority=-1))


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Has cuBLAS take its workspaces from the pool of the graph that is recorded, and from no other.

    PyTorch keeps one for each stream, and frees it with any graph of that stream, and when it compiles. So
    one from outside the pool could be freed under the graph. Dropping a trivial graph unbinds it.
    """

    def unbind() -> None:
        for stream in _recording_streams():
            with torch.cuda.stream(stream):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(capture_error_mode="thread_local")
                unused.zero_()
                graph.capture_end()
                graph.reset()

    torch.cuda.current_blas_handle()  # a thread's first cannot be made while recording
    unused = torch.empty(1, device="cuda")
    unbind()
    yield
    unbind()


class _NoWaiting(TorchDispatchMode):
    """Refuses a wait before CUDA can, whose own refusal breaks the process's random generator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # its wrapper takes longer than an operation does

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _may_wait(op) and _waits(op, args):
            raise RuntimeError(f"`{op.overloadpacket.__name__}` waits for the device")
        return op(*args, **(kwargs or {}))


@cache
def _may_wait(op: Any) -> bool:
    reads = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
    return reads or op in _INDEXING


def _waits(op: Any, args: Any) -> bool:
    if op in _INDEXING:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return isinstance(args[0], Tensor) and args[0].is_cuda
