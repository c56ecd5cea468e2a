"""Recording a function's launches as a CUDA graph."""

import gc
import weakref
from collections import defaultdict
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
_INDEXING = aten.index.Tensor, aten.index_put.default, aten.index_put_.default
_POOLS_BETWEEN_SWEEPS = 16
_new_pools = count(1)
_idle_streams: dict[int, list[torch.cuda.Stream]] = defaultdict(list)  # by device
_workspace_keepers: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}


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
    lane: "_Lane"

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
    if sibling is None and next(_new_pools) % _POOLS_BETWEEN_SWEEPS == 0:
        _sweep()  # or every graph that was ever dropped would keep its pool reserved
    for _ in range(2):
        try:
            return _capture(function, sibling)
        except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
            if "out of memory" not in str(error):  # streams and graphs take theirs from the driver
                raise
        _sweep()  # recording cannot reclaim what training has left in the allocator's cache
    raise CaptureError("there is too little free memory to record a graph")


def _sweep() -> None:
    with RECORDING:
        torch.cuda.empty_cache()


class _Lane:
    """A stream that the graphs of one pool are recorded on, and no others while they live.

    cuBLAS has a workspace for each stream, so graphs of different pools can then run side by side.
    """

    def __init__(self) -> None:
        idle = _idle_streams[torch.cuda.current_device()]
        self.stream = idle.pop() if idle else torch.cuda.Stream()
        weakref.finalize(self, idle.append, self.stream)


def _capture(function: Callable[[], T], sibling: Replay[Any] | None) -> Replay[T]:
    torch.cuda.current_blas_handle()  # a thread's first cannot be made while recording
    with RECORDING, _no_collection():
        lane, pool = (_Lane(), None) if sibling is None else (sibling.lane, sibling.graph.pool())
        with torch.cuda.stream(lane.stream):
            # PyTorch frees workspaces under the graphs that use them: when it compiles, and lately also with
            # any graph of the stream. So they come from a pool that is kept for good and serves nothing else.
            keeper = _workspace_keepers.get(lane.stream)  # dropped only after this recording
            _workspace_keepers[lane.stream] = _record(_use_workspaces, keeper and keeper.pool())[0]
            return Replay(*_record(function, pool), lane)


def _use_workspaces() -> None:
    def multiply() -> None:
        square = torch.zeros(16, 16, device="cuda")
        torch.addmm(square[0], square, square @ square)

    with alongside(multiply, torch.device("cuda")):
        multiply()


def _record(function: Callable[[], T], pool: Any) -> tuple[torch.cuda.CUDAGraph, T]:
    """Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        with _NoWaiting():
            return graph, function()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CaptureError(str(error).partition("\n")[0]) from error
    finally:
        graph.capture_end()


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
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        function()
        yield
        return
    branch = _branch_of(torch.cuda.current_stream())
    branch.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(branch):
            function()
        yield
    finally:
        torch.cuda.current_stream().wait_stream(branch)


@cache
def _branch_of(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream.device, priority=-1)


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
