"""Launching Triton kernels with little host work, and compiling them side by side.

Triton's own dispatch takes longer than many of our kernels run. After the first launch of each
specialization, which goes through Triton, the compiled kernel is called directly.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

_rehearsal: ContextVar[tuple[ThreadPoolExecutor, dict[Any, Future[None]]] | None] = ContextVar(
    "rehearsal", default=None
)


class Kernel:
    """A Triton kernel, launched as `kernel[grid](...)`. Constants come last, and by keyword."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._ready: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, (*grid, 1, 1)[:3])

    def _launch(self, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        # The key tells apart at least what Triton specializes on.
        key: list[Any] = [*constants.values()]
        values = []
        for value in arguments:
            kind = type(value)
            if kind is int:
                key.append((value >> 31) * 4 + (value == 1) + 2 * (value & 15 == 0))
            elif value is None or kind is float:
                key.append(kind)
            elif isinstance(value, Tensor):
                tensor, value = value, value.data_ptr()
                key.append(tensor.dtype if value & 15 == 0 else (tensor.dtype,))
            else:
                key.append((value.base.dtype, *value.block_shape))
            values.append(value)
        device = tensor.get_device()
        specialization = (device, *key)

        ready, rehearsal = self._ready.get(specialization), _rehearsal.get()
        if rehearsal is not None:
            threads, jobs = rehearsal
            if ready is None and device >= 0 and (self, specialization) not in jobs:
                triton.runtime.driver.active.get_current_target()  # its lazy start is not thread-safe
                jobs[self, specialization] = threads.submit(self._compile, device, grid, arguments, constants)
        elif ready is not None:
            ready(grid, values)
        else:
            compiled = self.function[grid](*arguments, **constants)
            if compiled is not None:  # the interpreter compiles nothing
                trailing = [constants[name] for name in self.function.arg_names[len(arguments) :]]
                self._ready[specialization] = _direct(compiled, device, trailing)

    def _compile(
        self, device: int, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]
    ) -> None:
        with torch.cuda.device(device):
            self.function.warmup(*arguments, grid=grid, **constants)[grid]  # indexing loads it


def _direct(compiled: Any, device: int, trailing: list[Any]) -> Callable[..., None]:
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    current_stream = triton.runtime.driver.active.get_current_stream

    def launch(grid: tuple[int, ...], values: list[Any]) -> None:
        run(*grid, current_stream(device), function, metadata, None, None, None, *values, *trailing)

    return launch


def kernel(*unspecialized: str) -> Callable[[Callable[..., None]], Kernel]:
    """`triton.jit` for a kernel that the host launches. The named arguments never cause a new build."""
    return lambda function: Kernel(triton.jit(function, do_not_specialize=unspecialized))


@contextmanager
def rehearsing() -> Iterator[None]:
    """Launch nothing, but compile in parallel what would be launched. Outputs stay unwritten."""
    jobs: dict[Any, Future[None]] = {}
    with ThreadPoolExecutor() as threads:
        token = _rehearsal.set((threads, jobs))
        try:
            yield
        finally:
            _rehearsal.reset(token)
    for job in jobs.values():
        job.result()


def fetch(tensor: Tensor) -> Callable[[], Any]:
    """Start copying a tensor to the host. Calling the result waits for that, but not for later launches."""
    copy = tensor.to("cpu", non_blocking=True, copy=True)
    if not tensor.is_cuda:
        return copy.tolist
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> Any:
        copied.synchronize()
        return copy.tolist()

    return wait
