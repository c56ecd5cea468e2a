"""The operations on a state, each by its Triton kernel where that may serve and otherwise by PyTorch."""

import torch
from torch import Tensor

from logitless.counter import reference
from logitless.counter.codes import State
from logitless.counter.reference import Rule
from logitless.counter.selftest import Variant, serves
from logitless.head import DTYPES
from logitless.kernels.support import on_device

_WIDEST_ROW = 2**15  # that the update kernel can hold in registers


def update(state: State, gradient: Tensor, rule: Rule, *, faults: Tensor, skip: Tensor | None = None) -> None:
    """Take one step in place, with no host sync. Nothing changes if the scalar `skip` is not zero.

    A row whose gradient is all zeros stays as it was, and so does an expert that got no token. A row whose
    gradient is not finite stays too, and is counted in the int32 scalar `faults`.
    """
    if gradient.shape != state.shape:
        raise ValueError(f"the gradient is {list(gradient.shape)} but the weights are {list(state.shape)}")
    device = state.codes.device
    for name, given in (("the gradient", gradient), ("lr", rule.lr), ("faults", faults), ("skip", skip)):
        if isinstance(given, Tensor) and given.device != device:
            raise ValueError(f"{name} is on {given.device} but the weights are on {device}")
    fits = gradient.dtype in DTYPES and state.width <= _WIDEST_ROW
    if fits and serves("update", Variant(device, gradient.dtype, state.width, state.ticks)):
        from logitless.counter import update_kernel

        with on_device(gradient.device):
            update_kernel.update(state, gradient, rule, skip, faults)
    else:
        reference.update(state, gradient.detach(), rule, skip, faults)


def expand(codes: Tensor, scale: Tensor, width: int, ticks: int, dtype: torch.dtype) -> Tensor:
    """The weights that the model sees."""
    dense = scale.new_empty(*scale.shape, width, dtype=dtype)
    if dtype in DTYPES and serves("expand", Variant(codes.device, dtype, width, ticks)):
        from logitless.counter import expand_kernel

        with on_device(dense.device):
            expand_kernel.expand(codes, scale, ticks, dense)
    else:
        reference.expand(codes, scale, ticks, dense)
    return dense
