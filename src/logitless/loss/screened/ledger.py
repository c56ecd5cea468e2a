"""Each gradient's variance and energy (its squared norm), kept on the device until they are judged.

Both are in units of the largest upstream gradient, which keeps their squares within float32's range.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.loss.job import Job

# The bias's gradient takes as much from a small hidden state as from a large one, so where it is trained
# no token's size counts for less than this share of the typical.
SMALLEST_SIZE = 0.7

HIDDEN, HEAD, _SHARED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # the table's rows
_COLUMNS = tl.constexpr(8)
_VARIANCE, _ENERGY, _BIAS_ENERGY = 2, 3, 4


class Reading(NamedTuple):
    expected_energy: float
    variance: float
    energy: float
    inherited_variance: float  # the part of `variance` that comes from the forward pass

    def inherits_within(self, relative_error: float) -> bool:
        return self.inherited_variance <= relative_error**2 * self.expected_energy

    def within(self, relative_error: float) -> bool:
        return self.variance <= relative_error**2 * self.energy


@triton.jit
def open_ledger(
    table: tl.tensor,
    hidden_energy: tl.tensor,
    hidden_variance: tl.tensor,
    head_energy: tl.tensor,
    head_variance: tl.tensor,
    unit: tl.tensor,
    squared_size: tl.tensor,
    repaired: tl.tensor,
) -> None:
    """Enter the expected energies, and the variances inherited from the forward pass."""
    tl.store(table + HIDDEN * _COLUMNS, hidden_energy)
    tl.store(table + HIDDEN * _COLUMNS + 1, hidden_variance)
    tl.store(table + HEAD * _COLUMNS, head_energy)
    tl.store(table + HEAD * _COLUMNS + 1, head_variance)
    tl.store(table + _SHARED * _COLUMNS, unit)
    tl.store(table + _SHARED * _COLUMNS + 1, squared_size)
    tl.store(table + _SHARED * _COLUMNS + 2, repaired.to(tl.float32))


class Ledger:
    def __init__(self, job: Job) -> None:
        self._needs, self._scale = job.needs, job.head.scale
        self.table = torch.empty(3, _COLUMNS.value, dtype=torch.float32, device=job.device)
        *self._rows, self.unit = self.table.unbind()  # each starts with what kernels read of it

    def expected_energy(self, side: int) -> Tensor:
        return self._rows[side]

    def enter_variance(self, side: int, terms: Tensor) -> None:
        torch.sum(terms, (0, 1), out=self._rows[side][_VARIANCE])

    def enter_energy(self, side: int, terms: Tensor, bias_gradient: Tensor | None) -> None:
        torch.sum(terms, 0, out=self._rows[side][_ENERGY])
        if side == HEAD.value and bias_gradient is not None:
            self._rows[side][_BIAS_ENERGY] = (bias_gradient / (self.unit[0] * self._scale)).square_().sum()

    def read(self, table: list[list[float]]) -> list[Reading]:
        """Each side's reading, from a copy of the table."""
        *rows, (_, squared_size, repaired, *_) = table
        if self._needs.bias:
            row = rows[HEAD.value]
            of_bias = row[_BIAS_ENERGY] * squared_size * SMALLEST_SIZE**2
            row[_ENERGY] = min(row[_ENERGY], of_bias) if self._needs.weight else of_bias
        # After a failed audit the tables of norms prove nothing.
        return [
            Reading(row[0], row[1] + row[_VARIANCE], math.nan if repaired else row[_ENERGY], row[1])
            for row in rows
        ]
