"""The memory of a packed head. `packed/codes.py` explains and fills it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.kernels.tiles import ceil_div
from logitless.sampling.options import TILE

UNIT = 256  # channels
_PLANES = {6: (3, 64), 8: (2, 128)}  # a unit's stored planes, and their width
FACTS = 5
_SURVEYED = 2048  # rows whose spread stands for a matrix's


class Codes(NamedTuple):
    codes: Tensor
    facts: Tensor  # [FACTS, entries rounded up to whole tiles]
    frame: Tensor  # [4, dim]: the head's centre and gain, and the hidden states'

    @property
    def bits(self) -> int:
        return self.codes.shape[2] * self.width * 8 // UNIT

    @property
    def width(self) -> int:
        return self.codes.shape[4]


def _shapes(weight: Tensor, bits: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    tiles, dim = ceil_div(len(weight), TILE), weight.shape[1]
    planes, width = _PLANES[bits]
    codes = (tiles, ceil_div(dim, UNIT), planes, TILE, width)
    return [(codes, torch.int8), ((FACTS, tiles * TILE), torch.float32), ((4, dim), torch.float32)]


def size(weight: Tensor, bits: int) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in _shapes(weight, bits))


def allocate(weight: Tensor, bits: int) -> Codes:
    with torch.inference_mode(False):  # it is refilled in place, in any mode
        return Codes(*(weight.new_empty(shape, dtype=dtype) for shape, dtype in _shapes(weight, bits)))


def block_for(rows: int) -> int:
    """How many rows the screen takes at a time."""
    return next((block for block in (8, 16, 32) if rows <= block), 64)


def restored(packed: Codes) -> Tensor:
    """The float32 head that the codes stand for, with its last tile's padding."""
    planes = list(packed.codes.unbind(2))
    if len(planes) == 3:
        planes.append((planes[0] << 6) | ((planes[1] & 3) << 4) | ((planes[2] & 3) << 2))
    centre, gain = packed.frame[:2]
    codes = torch.stack(planes, 3).transpose(1, 2).flatten(2).flatten(0, 1)[:, : len(gain)]
    return codes * packed.facts[0, :, None] / gain + centre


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
