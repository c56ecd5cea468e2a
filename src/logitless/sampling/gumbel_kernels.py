"""The noise of a draw, in Triton. `gumbel.py` explains it."""

import triton
import triton.language as tl

from logitless.kernels.noise import keyed_bits, unit
from logitless.sampling import gumbel, options

TILE = tl.constexpr(options.TILE)
_TILE_INDICES = tl.constexpr(gumbel.TILE_INDICES)


@triton.jit
def _exponential(bits: tl.tensor) -> tl.tensor:
    u = tl.minimum(unit(bits), 1 - 2**-24)
    series = tl.fma(tl.fma(tl.fma(tl.fma(u, 0.2, 0.25), u, 1 / 3), u, 0.5), u * u, u)
    return tl.where(u < 1 / 32, series, -tl.log(1 - u))


@triton.jit
def _shortest(first: tl.tensor, second: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return _exponential(keyed_bits(first, second, tile * 2 + _TILE_INDICES)) * (1 / TILE)


@triton.jit
def noise_bound(first: tl.tensor, second: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Above all noise in a tile, by more than a score's rounding."""
    return 1e-3 - tl.log(_shortest(first, second, tile))


@triton.jit
def noise_at(first: tl.tensor, second: tl.tensor, tile: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """The noise of id `tile * TILE + lane`."""
    lucky = (keyed_bits(first, second, tile * 2 + (_TILE_INDICES + 1)) % TILE).to(tl.int32)
    fresh = _exponential(keyed_bits(first, second, tile * TILE + lane))
    return -tl.log(_shortest(first, second, tile) + tl.where(lane == lucky, 0.0, fresh))
