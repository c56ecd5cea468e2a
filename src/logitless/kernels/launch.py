"""Launching Triton kernels with little host work, and compiling them side by side.

Triton's own dispatch takes longer than many of our kernels run, so it only builds each specialization.
The compiled kernel is then called directly.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

Grid = tuple[int, ...]
Listener = Callable[["Kernel", Grid, tuple[Any, ...], dict[str, Any]], None]  # arguments, then constants
diverted: ContextVar[Listener | None] = ContextVar("diverted", default=None)


class Build(NamedTuple):
    """A compiled kernel, launched as `run(*grid, stream, *before, *values, *after)`."""

    run: Callable[..., None]
    before: tuple[Any, ...]
    after: tuple[Any, ...]
    compiled: Any  # owns the loaded code


class Kernel:
    """A Triton kernel, launched as `kernel[grid](...)`. Constants come last, and by keyword."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._ready: dict[tuple[Any, ...], Build] = {}

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return partial(self._launch, (*grid, 1, 1)[:3])

    def _launch(self, grid: Grid, *arguments: Any, **constants: Any) -> None:
        if (listener := diverted.get()) is not None:
            return listener(self, grid, arguments, constants)
        key, values = _read(arguments, constants)
        build = self._ready.get(key) or self.build(grid, arguments, constants)
        if build is None:
            self.function[grid](*arguments, **constants)
        else:
            run, before, after, _ = build
            run(*grid, stream_getter()(key[0]), *before, *values, *after)

    def build(self, grid: Grid, arguments: tuple[Any, ...], constants: dict[str, Any]) -> Build | None:
        """What serves these arguments, or None in the interpreter, which compiles nothing."""
        key = _read(arguments, constants)[0]
        if key[0] >= 0 and key not in self._ready:
            with torch.cuda.device(key[0]):
                options = {"enable_fp_fusion": True} | constants  # Triton is changing the default
                compiled = self.function.warmup(*arguments, grid=grid, **options)
                if compiled is not None:
                    compiled[grid]  # indexing loads it
                    before = compiled.function, compiled.packed_metadata, None, None, None
                    after = tuple(constants[name] for name in self.function.arg_names[len(arguments) :])
                    self._ready[key] = Build(compiled.run, before, after, compiled)
        return self._ready.get(key)


def _read(arguments: tuple[Any, ...], constants: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """A key that begins with the device and tells apart what Triton specializes on, and a build's values."""
    key: list[Any] = [*constants.values()]
    values = []
    for value in arguments:
        kind = type(value)
        if kind is int:
            key.append((value == 1 if value & 15 else 2) if -(2**31) <= value < 2**31 else (not value & 15,))
        elif value is None or kind is float:
            key.append(kind)
        elif isinstance(value, Tensor):
            tensor, value = value, value.data_ptr()
            key.append((tensor.dtype,) if value & 15 else tensor.dtype)
        else:
            key.append((value.base.dtype, *value.block_shape))
        values.append(value)
    return (tensor.get_device(), *key), values


@cache
def stream_getter() -> Callable[[int], int]:
    """Gives a device's current stream, as a build takes it."""
    return triton.runtime.driver.active.get_current_stream


def kernel(*unspecialized: str) -> Callable[[Callable[..., None]], Kernel]:
    """`triton.jit` for a kernel that the host launches. The named arguments never cause a new build."""
    return lambda function: Kernel(triton.jit(function, do_not_specialize=unspecialized))


@contextmanager
def diverting(listener: Listener) -> Iterator[None]:
    """Launch nothing, and tell `listener` what would be launched. Outputs stay unwritten."""
    token = diverted.set(listener)
    try:
        yield
    finally:
        diverted.reset(token)


@contextmanager
def rehearsing() -> Iterator[None]:
    """Launch nothing, but compile in parallel what would be launched."""
    jobs: dict[Any, Future[Build | None]] = {}

    def submit(launched: Kernel, grid: Grid, arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
        # Triton's name for a build on disk depends on the order in which kernels are first hashed.
        hash(launched.function)
        key = _read(arguments, constants)[0]
        if key[0] >= 0 and (launched, key) not in jobs:
            triton.runtime.driver.active.get_current_target()  # its lazy start is not thread-safe
            jobs[launched, key] = threads.submit(launched.build, grid, arguments, constants)

    with ThreadPoolExecutor() as threads, diverting(submit):
        yield
    for job in jobs.values():
        job.result()


def fetch(tensor: Tensor) -> Callable[[], Any]:
    """Start copying a tensor to the host. Calling the result waits for that, but not for later launches."""
    if diverted.get() is not None:  # nothing has written it
        tensor = torch.zeros_like(tensor)
    copy = tensor.to("cpu", non_blocking=True, copy=True)
    if not tensor.is_cuda:
        return copy.tolist
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> Any:
        copied.synchronize()
        return copy.tolist()

    return wait
