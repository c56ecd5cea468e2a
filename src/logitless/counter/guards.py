"""Refusing the ways of training that would otherwise go wrong in silence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from logitless.counter.codes import State


class SpentGradient(Tensor):
    """Stands for a gradient that backward has applied and freed. Whatever would use it fails."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor) -> "SpentGradient":
        return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return "SpentGradient()"

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(
            "with in_backward=True this gradient was applied and freed during backward, so it cannot be "
            "accumulated, measured, clipped or unscaled: call step() after each backward and do none of "
            "those, or leave in_backward off (as transformers' Trainer needs)"
        )


def refuse_several_processes() -> None:
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        raise RuntimeError(
            "in_backward=True would update each process's weights before their gradients are averaged: "
            "leave it off when training in several processes"
        )


def check_replicas(states: Sequence[State], group: Any) -> None:
    """Refuse counter weights that differ between the ranks of a group."""
    sums = [
        tensor.view(-1).view(torch.int32).sum(dtype=torch.int32)
        for state in states
        for tensor in state.tensors().values()
    ]
    lowest = torch.stack(sums)
    highest = lowest.clone()
    distributed.all_reduce(lowest, distributed.ReduceOp.MIN, group)
    distributed.all_reduce(highest, distributed.ReduceOp.MAX, group)
    if not torch.equal(lowest, highest):
        raise RuntimeError(
            "the ranks hold different counter weights, which are buffers, and DDP was told not to broadcast "
            "buffers: build the model from the same seed or checkpoint on every rank"
        )
