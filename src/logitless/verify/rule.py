"""The comparison rule that self-tests, tests and benchmarks share.

Errors are measured against a wide reference and bounded by what stock PyTorch makes of the same inputs.
They are relative, because gradients are so small that an absolute tolerance would accept zeros.
"""

from typing import NamedTuple

import torch
from torch import Tensor

SCREENED_GRADIENT_ERROR = 0.01
_LUCK = 1.25
_ROUNDINGS = 4
# How far past the bound one row may be, measured against its own norm or a typical row's if larger.
_ROW_ALLOWANCE = 8


class Comparison(NamedTuple):
    error: float
    stock_error: float
    bound: float
    worst_row: float
    row_bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound and self.worst_row <= self.row_bound


def compare(result: Tensor, stock: Tensor, truth: Tensor, *, limit: float | None = None) -> Comparison:
    """Judge `result`, by `limit` if given and otherwise by stock's error. NaN never passes."""
    if result.shape != truth.shape:
        raise ValueError(f"the result is {tuple(result.shape)} but the truth is {tuple(truth.shape)}")
    error, worst_row = _errors(result, truth)
    stock_error, stock_worst_row = _errors(stock, truth)
    rounding = torch.finfo(result.dtype).eps / 2
    bound = _LUCK * stock_error + _ROUNDINGS * rounding if limit is None else limit
    return Comparison(error, stock_error, bound, worst_row, max(_ROW_ALLOWANCE * bound, 2 * stock_worst_row))


def agreement(result: Tensor, truth: Tensor) -> Comparison:
    """Judge ids or flags, none of which may differ. The error is the share that do."""
    return Comparison((result != truth).double().mean().item(), 0.0, 0.0, 0.0, 0.0)


def relative_error(result: Tensor, truth: Tensor) -> float:
    return _errors(result, truth)[0]


def _errors(result: Tensor, truth: Tensor) -> tuple[float, float]:
    """The relative error in Frobenius norm, and the worst row's."""
    if truth.numel() == 0:
        return 0.0, 0.0
    width = truth.shape[-1] if truth.ndim > 1 else 1
    rows = max(1, 2**24 // width)
    pairs = zip(
        result.detach().reshape(-1, width).split(rows),
        truth.detach().reshape(-1, width).split(rows),
        strict=True,
    )
    norms = [torch.stack([(a.double() - b.double()).norm(dim=1), b.double().norm(dim=1)]) for a, b in pairs]
    errors, sizes = torch.cat(norms, 1)
    total = sizes.norm().clamp(min=1e-150)
    typical = total / sizes.count_nonzero().clamp(min=1) ** 0.5
    return (errors.norm() / total).item(), (errors / sizes.clamp(min=typical)).max().item()
