"""Whether rounds pay, judged by counts alone. Everything is measured in plain decoding steps."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from logitless.decode.engine import LENGTHS, RUNNING, STATUS
from logitless.dflash.speculation_reference import NON_FINITE

_USUAL_CHANCE = 0.8  # that a good drafter's next draft is accepted
# At first, rounds may lose what so many that keep no draft do, but at most so many steps, and this share of
# the call's budget.
_TRIAL_ROUNDS, _TRIAL_STEPS, _TRIAL_SHARE = 12, 6, 0.05
_SAVINGS = 8  # a good run saves up to this many times as much


class Machine(NamedTuple):
    """What passes cost on a kind of device."""

    launch_bytes: float  # that could be read while a layer is launched
    doubling_rows: int  # that double the time of a product
    repacking: float = 0  # passes over the weights that a product of several rows adds

    @staticmethod
    def of(device: torch.device, dtype: torch.dtype) -> "Machine":
        if device.type != "cpu":
            return Machine(50e6, 192)
        return Machine(5e6, 10, 1) if dtype is torch.float32 else Machine(5e6, 20)


class Work(NamedTuple):
    """The size of a pass. A head counts as a layer."""

    layers: int
    weight_bytes: int

    def duration(self, rows: int, machine: Machine) -> float:
        passes = 1 + rows / machine.doubling_rows + (rows > 1) * machine.repacking
        return self.layers * machine.launch_bytes + self.weight_bytes * passes


def round_cost(target: Work, drafter: Work, batch: int, block: int, rows: int, machine: Machine) -> float:
    """The steps that a round takes as long as, if the target reads the first `rows` of each block."""
    spent = drafter.duration(batch * block, machine) + target.duration(batch * rows, machine)
    return spent / target.duration(batch, machine)


def best_rows(cost: Callable[[int], float], block: int) -> int:
    """How much of a block to verify, or 1 if no round would pay. A late draft is seldom reached."""

    def speed(rows: int) -> float:
        return sum(_USUAL_CHANCE**row for row in range(rows)) / cost(rows) if rows > 1 else 1.0

    return max((*(2**power for power in range((block - 1).bit_length())), block), key=speed)


@dataclass
class Tally:
    """Each sequence's part in a round counts as one round."""

    rounds: int = 0
    tokens: int = 0
    non_finite: int = 0  # rounds with a draft that was NaN or infinite


class Account:
    """Follows one call's outcomes, which the host sees in order, and later than they are launched.

    A batch is as fast as its slowest running sequence, so a round earns what that one gains.
    """

    def __init__(self, lengths: list[int], budget: int, cost: float) -> None:
        self.tally = Tally()
        self._starts = self._lengths = lengths
        self._end, self._cost = max(lengths) + budget, cost
        trial = min(_TRIAL_ROUNDS * (cost - 1), _TRIAL_STEPS)
        self._credit, self._most_credit = min(trial, _TRIAL_SHARE * budget), _SAVINGS * trial
        self._progress = 1  # the prompt gives the first token
        self._unseen: deque[int] = deque()

    @property
    def pays(self) -> bool:
        return self._credit >= 0

    @property
    def longest(self) -> int:
        """A length that no sequence will have passed once all that was launched has run."""
        return min(max(self._lengths) + sum(self._unseen), self._end)

    def launched(self, rows: int) -> None:
        self._unseen.append(rows)

    def observe(self, outcome: list[list[int]]) -> None:
        before, self._lengths = self._lengths, outcome[LENGTHS]
        if self._unseen.popleft() == 1:
            return
        gains = [now - then for now, then in zip(self._lengths, before, strict=True) if now > then]
        self.tally.rounds += len(gains)
        self.tally.tokens += sum(gains)
        self.tally.non_finite += sum(outcome[NON_FINITE])
        sequences = zip(self._lengths, self._starts, outcome[STATUS], strict=True)
        running = [now - start for now, start, status in sequences if status == RUNNING]
        if running and self.pays:
            earned, self._progress = min(running) - self._progress, min(running)
            self._credit = min(self._credit + earned - self._cost, self._most_credit)
