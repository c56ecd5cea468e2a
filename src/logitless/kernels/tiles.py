"""Launch shapes, as a pure function of the GPU's architecture. They are tuned offline."""

from functools import cache
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    """A product's tile: 128 rows by `cols`, advancing `step` along the inner dimension."""

    cols: int
    step: int
    warps: int
    stages: int
    resident: int = 0  # if set, so many programs a multiprocessor, which prefetch across tiles
    band: int = 16  # row tiles that stay in the L2 cache while they sweep the columns

    def options(self) -> dict[str, int]:
        return {"COLS": self.cols, "STEP": self.step, "num_warps": self.warps, "num_stages": self.stages}


class Tiles(NamedTuple):
    dense: Tile  # logits of consecutive vocabulary entries
    screen: Tile  # the same in int8
    listed: Tile  # logits of listed rows; `cols` must be 128
    combine: Tile  # weighted sums of listed rows
    weigh: Tile  # logits of a canvas; `cols` is a multiple of 128
    gather: Tile  # its sums of listed rows; the list is a load behind a load, so a buffer takes two stages
    copy_engine: bool  # tensor descriptors are served by hardware
    fast_int8: bool  # Triton's int8 product outruns its 16-bit one
    paired: bool = False  # int8 products go through `paired.py`
    ptx: bool = True
    multiprocessors: int = 1
    shared_bytes: int = 101_376  # the most that one program may use
    row_elements: int = 8192  # what one program of a row-wise kernel holds at a time

    def stages(self, stage_bytes: int, wanted: int) -> int:
        """As many pipeline stages as fit, up to `wanted`."""
        return max(1, min(wanted, (self.shared_bytes - 4096) // stage_bytes))

    def programs(self, tile: Tile, work: int) -> int:
        return min(work, self.multiprocessors * tile.resident) if tile.resident else work


ROWS = 128

_HOPPER = Tiles(
    dense=Tile(256, 64, 8, 3, resident=1),
    screen=Tile(128, 128, 4, 3),
    listed=Tile(128, 64, 4, 3),
    combine=Tile(128, 64, 4, 5),
    weigh=Tile(128, 64, 4, 3, resident=2),
    gather=Tile(256, 64, 8, 7),
    copy_engine=True,
    fast_int8=True,
    paired=True,
    shared_bytes=232_448,
)
# Fits the 101,376 bytes of shared memory that consumer cards allow.
_COMPACT = Tiles(
    dense=Tile(128, 32, 4, 4),
    screen=Tile(128, 64, 4, 4),
    listed=Tile(128, 32, 4, 4),
    combine=Tile(128, 32, 4, 4),
    weigh=Tile(128, 32, 4, 4, resident=2),
    gather=Tile(128, 32, 4, 5),
    copy_engine=False,
    fast_int8=True,
)
_BLACKWELL = _HOPPER._replace(
    dense=Tile(256, 64, 8, 3), screen=_COMPACT.screen, fast_int8=False, paired=False
)
# Triton's interpreter, whose cost is per program rather than per element.
INTERPRETED = _HOPPER._replace(ptx=False, multiprocessors=3, row_elements=2**17)


def tiles_for_architecture(major: int) -> Tiles:
    return {9: _HOPPER, 10: _BLACKWELL}.get(major, _COMPACT)


@cache
def tiles_for(device: torch.device) -> Tiles:
    if device.type != "cuda":
        return INTERPRETED
    gpu = torch.cuda.get_device_properties(device)
    nvidia = torch.version.hip is None
    tiles = tiles_for_architecture(gpu.major) if nvidia else _COMPACT
    return tiles._replace(ptx=nvidia, multiprocessors=gpu.multi_processor_count)


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def power_of_two(least: int) -> int:
    """Triton's own takes several microseconds."""
    return 1 << (least - 1).bit_length()


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def round_down(count: float, unit: int) -> int:
    """The largest multiple of `unit` within `count`, and at least one unit."""
    return max(1, int(count) // unit) * unit
