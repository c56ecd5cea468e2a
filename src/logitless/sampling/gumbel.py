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
    return keyed_gumbel(*stream_keys(seeds[:, None], steps[:, None]), ids)


def keyed_gumbel(first: Tensor, second: Tensor, ids: Tensor) -> Tensor:
    tile = TILE_INDICES + ids // TILE * 2
    bits = keyed_bits(first, second, torch.stack([ids, tile, tile + 1]).view(3, -1, ids.shape[-1]))
    fresh, shortest = exponential(bits[:2])
    return -torch.log(shortest / TILE + fresh.masked_fill((bits[2] - ids) % TILE == 0, 0))


def tile_peaks(first: Tensor, second: Tensor, tiles: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each tile's largest noise, and the lane that has it."""
    bits = keyed_bits(
        first, second, torch.arange(TILE_INDICES, TILE_INDICES + 2 * tiles, device=device)[None]
    )
    return -torch.log(exponential(bits[:, ::2]) / TILE), bits[:, 1::2] % TILE
