"""Each gradient's variance and energy (its squared norm), kept on the device until they are judged.

Both are in units of the largest upstream gradient, which keeps their squares within float32's range.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.loss.job import Needs

# The bias's gradient takes as much from a small hidden state as from a large one, so where it is trained
# no token's size counts for less than this share of the typical.
SMALLEST_SIZE = 0.7

HIDDEN, HEAD, SHARED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # the table's rows
_COLUMNS = tl.constexpr(8)
VARIANCE, ENERGY, _BIAS_ENERGY = 2, 3, 4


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
    tl.store(table + SHARED * _COLUMNS, unit)
    tl.store(table + SHARED * _COLUMNS + 1, squared_size)
    tl.store(table + SHARED * _COLUMNS + 2, repaired.to(tl.float32))


@kernel("count", "slot")
def _enter(terms: tl.tensor, count: tl.tensor, table: tl.tensor, slot: tl.tensor) -> None:
    total, k = tl.zeros((4096,), tl.float32), tl.arange(0, 4096)
    for start in range(0, count, 4096):
        total += tl.load(terms + start + k, start + k < count, 0.0)
    tl.store(table + slot, tl.sum(total))


class Ledger(NamedTuple):
    table: Tensor

    @staticmethod
    def like(stats: Tensor) -> "Ledger":
        return Ledger(stats.new_empty(3, _COLUMNS.value))

    def row(self, side: int) -> Tensor:
        """It starts with the side's expected energy, or with the unit."""
        return self.table[side]

    def enter(self, side: int, column: int, terms: Tensor, count: int) -> None:
        _enter[(1,)](terms, count, self.table, side * _COLUMNS.value + column, num_warps=16)

    def enter_bias(self, gradient: Tensor, scale: float) -> None:
        unit = self.table[SHARED.value, 0]
        self.table[HEAD.value, _BIAS_ENERGY] = (gradient / (unit * scale)).square_().sum()


def readings_of(table: list[list[float]], needs: Needs) -> list[Reading]:
    """Each side's reading, from a copy of the table."""
    *rows, (_, squared_size, repaired, *_) = table
    if needs.bias:
        row = rows[HEAD.value]
        of_bias = row[_BIAS_ENERGY] * squared_size * SMALLEST_SIZE**2
        row[ENERGY] = min(row[ENERGY], of_bias) if needs.weight else of_bias
    # After a failed audit the tables of norms prove nothing.
    return [
        Reading(row[0], row[1] + row[VARIANCE], math.nan if repaired else row[ENERGY], row[1]) for row in rows
    ]
