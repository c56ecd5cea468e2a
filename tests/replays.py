"""Runs planned launches, in the interpreter too."""

import ctypes
from types import SimpleNamespace

import torch
from machine import GPU

from logitless.kernels import launch, replay


def at(address, like):
    """A CPU tensor over this memory."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    memory = (ctypes.c_byte * (span * like.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.stride())


def interpreted_build(kernel, grid, arguments, constants):
    """Takes addresses, as a compiled kernel does."""

    def restored(value, like):
        if hasattr(like, "base"):
            return type(like)(**vars(value) | {"base": at(value.base.data_ptr(), like.base)})
        return at(value, like) if isinstance(like, torch.Tensor) else value

    def run(*values):
        kernel.function[values[:3]](*map(restored, values[4:], arguments), **constants)

    return launch.Build(run, (), (), None)


def checker(monkeypatch):
    """Compares a call through plans with a direct one, and counts the plans made."""
    made, plan = [], replay._Plan
    monkeypatch.setattr(replay, "_Plan", lambda *arguments: made.append(1) or plan(*arguments))

    def check(call):
        with monkeypatch.context() as direct:
            direct.setattr(replay, "_compiles", lambda _: False)
            truth = call()
        with monkeypatch.context() as planned:
            if not GPU:
                planned.setattr(replay, "_compiles", lambda _: True)
                planned.setattr(launch.Kernel, "build", interpreted_build)
                planned.setattr(launch, "stream_getter", lambda: abs)
            call()  # the second call with a signature makes its plan
            ours = call()
        assert all(a is b or torch.equal(a, b) for a, b in zip(ours, truth, strict=True))
        return ours

    return SimpleNamespace(check=check, made=made)
