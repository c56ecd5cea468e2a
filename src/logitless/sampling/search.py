"""How one program searches a row of logits, reading only the tiles whose maxima could matter.

Entries are ranked by falling logit, then rising id. A `(value, id)` pair stands for a place in that order.
"""

import triton
import triton.language as tl

from logitless.kernels.softmax import LOWEST, NOTHING, better
from logitless.sampling.gumbel_kernels import TILE, noisy

LAST = tl.constexpr(2**30)  # past every id
# Masses are summed as integers, so that the sum does not depend on which tiles are read, or when.
MASS_UNIT = tl.constexpr(2.0**40)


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
    """Halving by value is quicker on ordinary logits, and halving by ordinal ends on any.

    A negative turn expects the answer near `low`.
    """
    bottom, top = _value(low, GRAIN), _value(high, GRAIN)
    by_value = _ordinal(bottom + (top - bottom) * tl.where(turn < 0, 0.125, 0.5), GRAIN)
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
    return (tl.exp((logit - top) * coldness) * MASS_UNIT).to(tl.int64)


@triton.jit
def _swept(
    logits: tl.tensor,
    vocab: tl.tensor,
    listed: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    SWEEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`SWEEP` of the listed tiles, as a column, and their logits."""
    slot = start + tl.arange(0, SWEEP)[:, None]
    tile = tl.load(listed + slot, slot < count, LAST // TILE)
    ids = tile * TILE + tl.arange(0, TILE)[None, :]
    return tile, tl.load(logits + ids, ids < vocab, NOTHING).to(tl.float32)


@triton.jit
def _ahead(x: tl.tensor, tile: tl.tensor, value: tl.tensor, place: tl.tensor) -> tl.tensor:
    """`x`, with -inf for what does not rank before `(value, place)`."""
    ids = tile * TILE + tl.arange(0, TILE)[None, :]
    return tl.where((x > value) | ((x == value) & (ids < place)), x, NOTHING)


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
    """The number and the mass of the listed tiles' finite entries that rank before `(value, place)`."""
    numbers, masses = tl.zeros((SWEEP, TILE), tl.int32), tl.zeros((SWEEP, TILE), tl.int64)
    for start in range(0, count, SWEEP):
        tile, x = _swept(logits, vocab, listed, start, count, SWEEP)
        x = _ahead(x, tile, value, place)
        numbers, masses = numbers + (x > NOTHING).to(tl.int32), masses + mass_of(x, top, coldness)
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
    held = _swept(logits, vocab, listed, 0, count, SWEEP)[1]  # all there is, for a usual k
    found, turn = k + 1, -1
    while (found != k) & (high - low > 1):
        middle = _middle(low, high, turn, GRAIN)
        value = _value(middle, GRAIN)
        found = tl.sum((held >= value).to(tl.int32))
        if count > SWEEP:
            found += ahead_of(logits, vocab, listed + SWEEP, count - SWEEP, value, LAST, top, 1.0, SWEEP)[0]
        low, high, turn = tl.where(found >= k, middle, low), tl.where(found >= k, high, middle), turn + 1
    return _value(low, GRAIN)


@triton.jit
def race(
    logits: tl.tensor,
    vocab: tl.tensor,
    listed: tl.tensor,
    promise: tl.tensor,
    reach: tl.tensor,
    top: tl.tensor,
    coldness: tl.tensor,
    depth: tl.tensor,
    first_key: tl.tensor,
    second_key: tl.tensor,
    value: tl.tensor,
    place: tl.tensor,
    SWEEP: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """The id with the best noisy score, among those before `(value, place)` and within `depth` of the top.

    `promise` bounds each tile's scores. The tiles within `reach` of the most promising are opened first.
    """
    lane, lead = tl.arange(0, TILE)[None, :], tl.max(promise)
    best, winner = tl.cast(NOTHING, tl.float32), tl.cast(LAST, tl.int32)
    while lead > best:  # Triton 3.6 fails to compile this loop if it carries more than scalars
        level = tl.maximum(tl.maximum(lead - reach, best), LOWEST)
        count = list_tiles(listed, (promise >= tl.minimum(level, lead)) & (promise <= lead))
        bests, winners = tl.full((SWEEP, TILE), best, tl.float32), tl.full((SWEEP, TILE), winner, tl.int32)
        for start in range(0, count, SWEEP):
            tile, x = _swept(logits, vocab, listed, start, count, SWEEP)
            scaled = (_ahead(x, tile, value, place) - top) * coldness
            score = noisy(tl.where(scaled >= depth, scaled, NOTHING), first_key, second_key, tile, lane, PTX)
            bests, winners = better(bests, winners, score, tile * TILE + lane)
        best, lead = tl.max(bests), tl.max(tl.where(promise < tl.minimum(level, lead), promise, NOTHING))
        winner = tl.min(tl.where(bests == best, winners, LAST))
    return winner
