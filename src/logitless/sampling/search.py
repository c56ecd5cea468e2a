"""How one program searches a row of logits, reading only the tiles whose maxima could matter.

Entries are ranked by falling logit, then rising id. A `(value, id)` pair stands for a place in that order.
"""

import triton
import triton.language as tl

from logitless.kernels.softmax import NOTHING
from logitless.sampling.gumbel_kernels import TILE, noise_at, noise_bound

LAST = tl.constexpr(2**30)  # past every id
# Masses are summed as integers, so that the sum does not depend on which tiles are read, or when.
_MASS_UNIT = tl.constexpr(2.0**40)
FAINTEST = tl.constexpr(-28.0)  # a lower scaled logit has no mass in those units


@triton.jit
def tile_table(TILES: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    """Tile numbers, dealt round the groups because likely ids tend to be neighbours."""
    return tl.arange(0, GROUPS)[:, None] + tl.arange(0, TILES // GROUPS)[None, :] * GROUPS


@triton.jit
def _ordinal(value: tl.tensor, GRAIN: tl.constexpr) -> tl.tensor:
    """Numbers floats consecutively, if their last `GRAIN` bits are zero."""
    bits = value.to(tl.int32, bitcast=True)
    size = ((bits & 0x7FFFFFFF) >> GRAIN).to(tl.int64)
    return tl.where(bits < 0, -size, size)


@triton.jit
def _value(ordinal: tl.tensor, GRAIN: tl.constexpr) -> tl.tensor:
    size = (tl.abs(ordinal) << GRAIN).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(ordinal < 0, -size, size)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor, turn: tl.tensor, GRAIN: tl.constexpr) -> tl.tensor:
    """Halving by value is quicker on ordinary logits, and halving by ordinal ends on any."""
    bottom, top = _value(low, GRAIN), _value(high, GRAIN)
    by_value = _ordinal(0.5 * bottom + 0.5 * top, GRAIN)
    usable = (turn < 12) & (top - bottom < 1000) & (by_value > low) & (by_value < high)
    return tl.where(usable, by_value, (low + high) >> 1)


@triton.jit
def reached_by(tops: tl.tensor, top: tl.tensor, k: tl.tensor, GRAIN: tl.constexpr) -> tl.tensor:
    """A value that at least `k` of `tops` reach, and few more; -inf if there is none."""
    count = tl.sum((tops > NOTHING).to(tl.int32))
    low = _ordinal(tl.where(count < k, NOTHING, tl.min(tl.where(tops > NOTHING, tops, top))), GRAIN)
    high, turn = _ordinal(top, GRAIN) + 1, 0
    while (count > k + (k >> 3)) & (high - low > 1):
        middle = _middle(low, high, turn, GRAIN)
        found = tl.sum((tops >= _value(middle, GRAIN)).to(tl.int32))
        low, high = tl.where(found >= k, middle, low), tl.where(found >= k, high, middle)
        count, turn = tl.where(found >= k, found, count), turn + 1
    return _value(low, GRAIN)


@triton.jit
def list_tiles(listed: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Write the numbers of the `wanted` tiles, and count them."""
    ones = wanted.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones, 0) - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def mass_of(logit: tl.tensor, top: tl.tensor, coldness: tl.tensor) -> tl.tensor:
    return (tl.exp((logit - top) * coldness) * _MASS_UNIT).to(tl.int64)


@triton.jit
def ahead_of(
    logits: tl.tensor,
    vocab: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    value: tl.tensor,
    place: tl.tensor,
    top: tl.tensor,
    coldness: tl.tensor,
    SWEEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The number and the mass of the listed tiles' entries that rank before `(value, place)`."""
    slot, lane = tl.arange(0, SWEEP), tl.arange(0, TILE)[None, :]
    numbers, masses = tl.zeros((SWEEP, TILE), tl.int32), tl.zeros((SWEEP, TILE), tl.int64)
    tile = tl.load(listed + slot, slot < count, LAST // TILE)
    for start in range(0, count, SWEEP):
        ids = tile[:, None] * TILE + lane
        x = tl.load(logits + ids, ids < vocab, NOTHING).to(tl.float32)
        tile = tl.load(listed + start + SWEEP + slot, slot < count - start - SWEEP, LAST // TILE)
        ahead = (x > value) | ((x == value) & (ids < place))
        numbers += ahead.to(tl.int32)
        masses += mass_of(tl.where(ahead, x, NOTHING), top, coldness)
    return tl.sum(numbers), tl.sum(masses)


@triton.jit
def kth_cut(
    logits: tl.tensor,
    vocab: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    bottom: tl.tensor,
    top: tl.tensor,
    k: tl.tensor,
    SWEEP: tl.constexpr,
    GRAIN: tl.constexpr,
) -> tl.tensor:
    """A value that exactly `k` entries reach or, where a tie prevents that, the k-th largest."""
    low, high = _ordinal(bottom, GRAIN), _ordinal(top, GRAIN) + 1
    found, turn = k + 1, 0
    while (found != k) & (high - low > 1):
        middle = _middle(low, high, turn, GRAIN)
        found, _ = ahead_of(logits, vocab, listed, count, _value(middle, GRAIN), LAST, top, 1.0, SWEEP)
        low, high, turn = tl.where(found >= k, middle, low), tl.where(found >= k, high, middle), turn + 1
    return _value(low, GRAIN)


@triton.jit
def race(
    logits: tl.tensor,
    vocab: tl.tensor,
    tile: tl.tensor,
    tops: tl.tensor,
    top: tl.tensor,
    coldness: tl.tensor,
    depth: tl.tensor,
    first_key: tl.tensor,
    second_key: tl.tensor,
    value: tl.tensor,
    place: tl.tensor,
) -> tl.tensor:
    """The id with the best noisy score, among those before `(value, place)` and within `depth` of the top.

    `tile` is a `tile_table`. Each round opens every group's most promising tile.
    """
    scaled, lane = (tops - top) * coldness, tl.arange(0, TILE)[None, :]
    promise = scaled + noise_bound(first_key, second_key, tile)
    promise = tl.where((tops >= value) & (scaled >= depth), promise, NOTHING)
    leads = tl.max(promise, 1, keep_dims=True)
    best, winner = tl.cast(NOTHING, tl.float32), tl.cast(LAST, tl.int32)
    while tl.max(leads) > best:
        opened = tl.min(tl.where(promise == leads, tile, LAST // TILE), 1, keep_dims=True)
        ids = opened * TILE + lane
        x = tl.load(logits + ids, (ids < vocab) & (leads > best), NOTHING).to(tl.float32)
        kept = ((x > value) | ((x == value) & (ids < place))) & ((x - top) * coldness >= depth)
        score = tl.where(
            kept, tl.fma(x - top, coldness, noise_at(first_key, second_key, opened, lane)), NOTHING
        )
        found = tl.maximum(tl.max(score), best)
        winner = tl.minimum(
            tl.min(tl.where(score == found, ids, LAST)), tl.where(found == best, winner, LAST)
        )
        best, promise = found, tl.where(tile == opened, NOTHING, promise)
        leads = tl.max(promise, 1, keep_dims=True)
    return winner
