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
    rows: int = 16
    early: int = 1


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    parts: int  # programs that share one query's keys
    ahead: int = 4  # tiles of keys that are fetched before the inputs are ready
    early: int = 1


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
    cols = 32 if outputs >= 4096 and not gated else 16
    parts = 2 if divisible and width >= 2048 else 1
    ahead = min(width * bits // 8 // parts, 2**24 // (outputs * parts * (1 + gated))) // 128 * 128
    return ProductTile(cols, 64, 4, 4, parts, ahead)


@cache
def attention_tile(device: torch.device, heads: int, head_width: int, capacity: int) -> AttentionTile:
    """`heads` counts the key heads of the whole batch."""
    keys = 64 if head_width <= 128 else 32
    parts = max(1, min(ceil_div(capacity, keys), 32, tiles_for(device).multiprocessors // heads))
    return AttentionTile(16, keys, 4, 2, parts)
