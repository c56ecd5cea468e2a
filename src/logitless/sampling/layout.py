"""The memory of a packed head. `packed/codes.py` fills it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.kernels.tiles import ceil_div, power_of_two, round_up
from logitless.sampling.options import TILE

_PLANES = {6: (256, 3, 64), 8: (128, 1, 128)}  # so many channels are stored as so many planes, so wide
FACTS = 6
COUNTERS = 4
_SURVEYED = 2048  # rows whose spread stands for a matrix's


class Codes(NamedTuple):
    codes: Tensor  # [tiles, planes, TILE, width], the order in which the screens read them
    facts: Tensor  # [FACTS, entries rounded up to whole tiles]
    frame: Tensor  # [4, dim]: the head's centre and gain, and the hidden states'
    counters: Tensor  # how the next draw's start, which tells it how the last ones fared
    bits: int

    @property
    def channels(self) -> int:
        return self.codes.shape[1] * self.codes.shape[3] * 8 // self.bits


def _shapes(weight: Tensor, bits: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    (vocab, dim), (channels, planes, width) = weight.shape, _PLANES[bits]
    return [
        ((ceil_div(vocab, TILE), ceil_div(dim, channels) * planes, TILE, width), torch.int8),
        ((FACTS, round_up(vocab, TILE)), torch.float32),
        ((4, dim), torch.float32),
        ((COUNTERS,), torch.int32),
    ]


def size(weight: Tensor, bits: int) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in _shapes(weight, bits))


def allocate(weight: Tensor, bits: int) -> Codes:
    with torch.inference_mode(False):  # it is refilled in place, in any mode
        codes, facts, frame, counters = (
            weight.new_empty(shape, dtype=x) for shape, x in _shapes(weight, bits)
        )
        return Codes(codes, facts.zero_(), frame, counters.zero_(), bits)


def block_for(rows: int) -> int:
    """How many rows a product takes at a time."""
    return min(max(8, power_of_two(rows)), 256)


def restored(packed: Codes) -> Tensor:
    """The float32 head that the codes stand for, with its last tile's padding."""
    codes, (centre, gain) = packed.codes.transpose(1, 2).flatten(0, 1), packed.frame[:2]
    if packed.bits == 6:
        first, second, third = (codes[:, quarter::3] for quarter in range(3))
        codes = torch.cat([first, second, third, (first << 6) | ((second & 3) << 4) | ((third & 3) << 2)], 1)
    return codes.flatten(1)[:, : len(gain)] * packed.facts[0, :, None] / gain + centre


def survey_stride(rows: Tensor) -> int:
    return ceil_div(len(rows), _SURVEYED)


def frame_for(weight: Tensor, like: Tensor | None) -> Tensor:
    """Centres, and gains that give a channel one spread in both operands. Any finite ones are safe."""
    spread, centre = _moments(weight[:: survey_stride(weight)])
    hidden_spread, hidden_centre = torch.ones_like(spread), torch.zeros_like(centre)
    if like is not None and len(like):
        # Few rows say little about a channel, so their figures are drawn toward the neutral ones.
        hidden_spread, hidden_centre = _moments(like[:: survey_stride(like)])
        hidden_spread = hidden_spread + hidden_spread.mean() * (4 / len(like))
        hidden_centre = hidden_centre * (len(like) / (len(like) + 1))
    ratio = (hidden_spread / hidden_spread.mean()) / (spread / spread.mean())
    gain = ratio.sqrt().nan_to_num(1.0).clamp(2**-8, 2**8)
    return torch.stack([centre, gain, hidden_centre, 1 / gain])


def _moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    return torch.std_mean(rows.float().nan_to_num_(0.0, 0.0, 0.0), 0, correction=0)
