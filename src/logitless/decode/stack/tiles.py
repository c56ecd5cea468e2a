"""Launch shapes for the layers' kernels, as pure functions of shapes and the GPU. They are tuned offline."""

from functools import cache
from typing import NamedTuple

import torch

from logitless.kernels.tiles import ceil_div, tiles_for

MOST_ROWS = 64  # beyond, a product is no longer bound by reading its matrix


class ProductTile(NamedTuple):
    """A program makes `cols` outputs. Each of its warps takes `step` inputs at a time."""

    cols: int
    step: int
    warps: int
    stages: int
    parts: int = 1  # programs that share one sum
    ahead: int = 0  # bytes of each matrix row that are fetched before the inputs are ready
    pace: int = 0
    rows: int = 16
    early: int = 0


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    parts: int  # programs that share one query's keys
    ahead: int = 4  # tiles of keys that are fetched before the inputs are ready
    early: int = 0


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def overlaps(device: torch.device) -> bool:
    tiles = tiles_for(device)
    return tiles.ptx and tiles.copy_engine


@cache
def product_tile(
    device: torch.device, rows: int, outputs: int, width: int, bits: int, gated: bool, divisible: bool
) -> ProductTile:
    """`divisible` allows partial sums. The order of summation never depends on `rows`."""
    if bits < 16:
        return ProductTile(32, 128, 4, 3, 2 if divisible else 1, 512)
    if width <= 1024 and not divisible:
        return ProductTile(8 if gated else 16, 256, 4, 3)
    if outputs * width <= 2**22 and divisible:
        return ProductTile(32, 128, 4, 3, ceil_div(width, 512))
    if divisible:
        return ProductTile(32, 128, 4, 3, 1, 2048)
    return ProductTile(16, 128, 4, 3, 1, 512 if gated else 2048)


@cache
def attention_tile(device: torch.device, heads: int, head_width: int, capacity: int) -> AttentionTile:
    """`heads` counts the key heads of the whole batch."""
    keys = 64 if head_width <= 128 else 32
    parts = max(1, min(ceil_div(capacity, keys), 32, tiles_for(device).multiprocessors // heads))
    return AttentionTile(16, keys, 4, 3, parts)
