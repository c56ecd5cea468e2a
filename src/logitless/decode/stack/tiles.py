"""Launch shapes for the layers' kernels, as pure functions of shapes and the GPU. They are tuned offline."""

from functools import cache
from typing import NamedTuple

import torch

from logitless.kernels.tiles import ceil_div, power_of_two, tiles_for

MOST_ROWS = 32  # beyond, cuBLAS multiplies dense matrices faster
MOST_PARTS = 32  # programs that may share one query's keys
WARPS = 4
# When a kernel lets the next one start. An early start hides the next one's loads, but its programs then
# crowd onto the multiprocessors that have room.
AT_START, AT_INPUTS, AT_SUMS, AT_END = range(4)

_HELD_WIDTH = 1024  # inputs that one program takes in a single step
_HELD_WEIGHTS = 13 * 2**20  # what fits in shared memory, across an H100
_AHEAD_BYTES = 12 * 2**20  # more would push itself out of the L2 cache
_SHARED_BYTES = 200 * 2**10


class ProductTile(NamedTuple):
    """A program makes `rows` by `cols` outputs. Each of its warps takes `step` inputs at a time."""

    cols: int
    step: int
    stages: int
    parts: int = 1  # programs that share one sum
    ahead: int = 0  # bytes of each matrix row that are fetched before the inputs are ready
    rows: int = 16
    handover: int = AT_INPUTS


class AttentionTile(NamedTuple):
    keys: int
    parts: int  # programs that share one query's keys
    handover: int
    queries: int = 16
    stages: int = 3


def overlaps(device: torch.device) -> bool:
    tiles = tiles_for(device)
    return tiles.ptx and tiles.copy_engine


def takes_heads(width: int) -> bool:
    return width % 8 == 0 and width <= 256


def row_tile(rows: int) -> int:
    return 1 if rows == 1 else 16 if rows <= 16 else 32


@cache
def product_tile(
    device: torch.device, rows: int, outputs: int, width: int, bits: int, gated: bool, divisible: bool
) -> ProductTile:
    """`divisible` allows partial sums. Only `step` and `parts` order a sum, and neither depends on `rows`."""
    gpu, rows = tiles_for(device), row_tile(rows)

    def parts_to_fill(cols: int) -> int:
        return max(1, min(4, 2 * gpu.multiprocessors // ceil_div(outputs, cols))) if divisible else 1

    if not gpu.copy_engine:  # as little shared memory as consumer cards have
        step = 128 if bits == 4 else 64
        return ProductTile(16 if gated else 32, step, 3, parts_to_fill(32), rows=rows)
    small = divisible and outputs * width <= _HELD_WEIGHTS and width <= 8 * _HELD_WIDTH
    if bits == 16 and (width <= _HELD_WIDTH or small):
        cols = (8 if gated else 16) * (2 if rows > 1 and outputs * (1 + gated) >= 4096 else 1)
        step = max(16, power_of_two(min(width, _HELD_WIDTH)) // WARPS)
        handover = AT_START if rows == 1 or gated or divisible else AT_SUMS
        return ProductTile(cols, step, 1, ceil_div(width, _HELD_WIDTH), rows=rows, handover=handover)

    step = 128
    if bits == 4 and divisible:
        cols, step, stages, parts = 32, 256, 3, parts_to_fill(32)
    elif bits < 16:
        cols = 32 if divisible or outputs > 8192 else 16
        stages, parts = 3 if gated or outputs > 8192 else 4, parts_to_fill(cols)
    elif divisible and 0.9 < ceil_div(outputs, 32) / gpu.multiprocessors <= 1:
        cols, parts = 32, 1  # one program a multiprocessor, with most of its shared memory
        stages = 1 + _SHARED_BYTES // (2 * step * WARPS * (cols + rows))
    elif divisible:
        cols, stages, parts = 32, 3, parts_to_fill(32)
    else:
        cols = 32 if rows > 16 and not gated else 16
        stages = 4 if rows == 1 or (rows == 16 and not gated) else 3
        parts = 1
    ahead = _AHEAD_BYTES // (outputs * (1 + gated) * parts) * bits // 16 // 128 * 128
    handover = AT_INPUTS if outputs * width <= _HELD_WEIGHTS else AT_SUMS if gated or divisible else AT_END
    return ProductTile(cols, step, stages, parts, ahead, rows, handover)


@cache
def attention_tile(
    device: torch.device, heads: int, group: int, head_width: int, capacity: int, rows: int
) -> AttentionTile:
    """Key `heads` and `rows` are the whole batch's. The order of a sum does not depend on `rows`."""
    keys, programs = 64 if head_width <= 128 else 32, tiles_for(device).multiprocessors
    if group >= 4:  # a draft's queries then fill several tiles, and all of their programs should fit at once
        programs = programs * 3 // 4
    parts = max(1, min(ceil_div(capacity, keys), MOST_PARTS, programs // heads))
    return AttentionTile(keys, parts, AT_START if rows == 1 else AT_INPUTS)
