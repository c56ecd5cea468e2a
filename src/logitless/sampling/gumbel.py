"""The noise of a draw, in PyTorch. `gumbel_kernels.py` makes the same in Triton.

An id's noise is `-log(wait)`, with independent standard exponential waits. Each tile of ids first draws its
shortest wait and who has it. As waits are memoryless, the others are that plus a fresh one. So one number
bounds a whole tile's noise, and the far tail is resolved to 2**-39.
"""

import torch
from torch import Tensor

from logitless.kernels.hashing import keyed_bits, stream_keys, unit
from logitless.sampling.options import TILE

TILE_INDICES = 2**30  # past every id


def exponential(bits: Tensor) -> Tensor:
    return -torch.log1p(-unit(bits).clamp(max=1 - 2**-24))


def gumbel(seeds: Tensor, steps: Tensor, ids: Tensor) -> Tensor:
    """The noise of `ids`, which broadcast against `[rows, 1]`."""
    first, second = stream_keys(seeds[:, None], steps[:, None])
    tile = TILE_INDICES + ids // TILE * 2
    shortest = exponential(keyed_bits(first, second, tile)) / TILE
    lucky = keyed_bits(first, second, tile + 1) % TILE == ids % TILE
    return -torch.log(shortest + exponential(keyed_bits(first, second, ids)).masked_fill(lucky, 0))


def tile_peaks(seeds: Tensor, steps: Tensor, tiles: int) -> tuple[Tensor, Tensor]:
    """Each tile's largest noise, and the id that has it."""
    first, second = stream_keys(seeds[:, None], steps[:, None])
    tile = torch.arange(tiles, device=seeds.device)
    peaks = -torch.log(exponential(keyed_bits(first, second, TILE_INDICES + tile * 2)) / TILE)
    return peaks, tile * TILE + keyed_bits(first, second, TILE_INDICES + tile * 2 + 1) % TILE
