"""The noise of a draw, in Triton. `gumbel.py` explains it."""

import triton
import triton.language as tl

from logitless.kernels.noise import keyed_bits, unit
from logitless.sampling import gumbel, options

TILE = tl.constexpr(options.TILE)
_TILE_INDICES = tl.constexpr(gumbel.TILE_INDICES)
_LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _log2(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:  # one instruction in place of twenty, and within 2**-22
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = tl.log2(x)
    return result


@triton.jit
def _exponential(bits: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Every product is an explicit fma or exact, so that all kernels round it alike."""
    u = tl.minimum(unit(bits), 1 - 2**-24)
    series = tl.fma(tl.fma(tl.fma(tl.fma(u, 0.2, 0.25), u, 1 / 3), u, 0.5), u * u, u)
    return tl.where(u < 1 / 16, series, tl.fma(_log2(1 - u, PTX), -_LN2, 0.0))


@triton.jit
def _shortest(first: tl.tensor, second: tl.tensor, tile: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return _exponential(keyed_bits(first, second, tile * 2 + _TILE_INDICES), PTX) * (1 / TILE)


@triton.jit
def noise_bound(first: tl.tensor, second: tl.tensor, tile: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Above all noise in a tile, by more than a score's rounding."""
    return 1e-3 - _LN2 * _log2(_shortest(first, second, tile, PTX), PTX)


@triton.jit
def noisy(
    scaled: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    tile: tl.tensor,
    lane: tl.tensor,
    PTX: tl.constexpr,
) -> tl.tensor:
    """`scaled` plus the noise of id `tile * TILE + lane`."""
    lucky = (keyed_bits(first, second, tile * 2 + (_TILE_INDICES + 1)) % TILE).to(tl.int32)
    fresh = _exponential(keyed_bits(first, second, tile * TILE + lane), PTX)
    wait = _shortest(first, second, tile, PTX) + tl.where(lane == lucky, 0.0, fresh)
    return tl.fma(_log2(wait, PTX), -_LN2, scaled)
