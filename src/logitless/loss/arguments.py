"""Checking and flattening the arguments that the losses share."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.head import Head, check_tensor
from logitless.loss.dispatch import METHODS
from logitless.loss.request import Operands, Options

_REDUCTIONS = ("mean", "sum", "none")
_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Layout(NamedTuple):
    """How per-token results go back to the caller's shape."""

    shape: torch.Size
    shift: int

    def restore(self, flat: Tensor) -> Tensor:
        result = flat.view(self.shape)
        return result[..., : -self.shift].contiguous() if self.shift else result


def labelled_operands(
    hidden: Tensor,
    head: Head,
    labels: Tensor,
    ignore_index: int,
    shift: int,
    features: Tensor | None,
    up: Tensor | None,
) -> tuple[Operands, Layout]:
    check_tensor("labels", labels, hidden.device)
    if labels.dtype not in _LABEL_DTYPES:
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(f"labels must be {tuple(hidden.shape[:-1])} like hidden, not {tuple(labels.shape)}")
    if shift < 0 or (shift and labels.ndim == 0):
        raise ValueError(f"shift must be zero or more, and needs a sequence axis; got {shift}")
    layout = Layout(labels.shape, shift)
    if features is not None or up is not None:
        features, up = _checked_low_rank(hidden, head, features, up)
    labels = labels.long()
    if shift:  # moving the labels spares a copy of the hidden states
        labels = F.pad(labels[..., shift:], (0, min(shift, labels.shape[-1])), value=ignore_index)
    if labels.ndim != 1:
        hidden, labels = hidden.reshape(-1, head.dim), labels.reshape(-1)
    return Operands(hidden, head.weight, head.bias, features, up, labels), layout


def _checked_low_rank(hidden: Tensor, head: Head, features: Any, up: Any) -> tuple[Tensor, Tensor]:
    check_tensor("low_rank's features", features, hidden.device)
    check_tensor("low_rank's matrix", up, hidden.device)
    if (
        up.ndim != 2
        or up.shape[0] != head.vocab
        or not up.shape[1]
        or features.shape != (*hidden.shape[:-1], up.shape[1])
    ):
        raise ValueError(
            f"low_rank must be features [..., rank] like hidden and a matrix [{head.vocab}, rank], "
            f"not {tuple(features.shape)} and {tuple(up.shape)}"
        )
    return features.reshape(-1, up.shape[1]).to(hidden.dtype), up.to(hidden.dtype)


def cooled(head: Head, temperature: float) -> Head:
    """Dividing after the cap is the same as dividing the scale and the cap."""
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {temperature}")
    softcap = None if head.softcap is None else head.softcap / temperature
    return Head(head.weight, head.bias, head.scale / temperature, softcap)


def checked_options(
    head: Head,
    ignore_index: int,
    method: str,
    workspace_mib: float | None,
    reduction: str = "none",
    **more: Any,
) -> Options:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r}")
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}")
    if method == "screened" and head.weight.dtype != torch.bfloat16:
        raise ValueError(f'method="screened" serves bfloat16 only, not {head.weight.dtype}')
    if workspace_mib is not None and not 0 < workspace_mib < math.inf:
        raise ValueError(f"workspace_mib must be positive and finite, or None, not {workspace_mib}")
    workspace_mib = None if workspace_mib is None else float(workspace_mib)
    return Options(head.scale, head.softcap, int(ignore_index), method, workspace_mib, reduction, **more)
