"""Which entries to rescore: those whose upper bound reaches what the draw will likely depend on.

Nothing here bears on correctness. The draw checks that all it used was exact, and else asks for every logit.
"""

import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.softmax import LOWEST, NOTHING
from logitless.sampling.draw_kernels import table_size
from logitless.sampling.gumbel_kernels import TILE, noise_at, noise_bound
from logitless.sampling.search import reached_by
from logitless.sampling.settings import coldness_of, filters_of, keys_of


@kernel("tiles")
def _aim(settings: tl.tensor, floors: tl.tensor, tiles: tl.tensor, TILES: tl.constexpr) -> None:
    row, tile = tl.program_id(0).to(tl.int64), tl.arange(0, TILES)
    own = floors + row * tiles + tile
    guesses = tl.load(own, tile < tiles, LOWEST)
    coldness = coldness_of(settings, row)
    k, top_p, depth = filters_of(settings, row)
    first_key, second_key = keys_of(settings, row)
    lane = guesses.to(tl.int32, bitcast=True) & (TILE - 1)
    guesses = tl.where(guesses > 0.5 * LOWEST, guesses - tl.abs(guesses) * 2**-15, NOTHING)
    top = tl.max(guesses)
    floor = tl.full((TILES,), 0, tl.float32) + top
    if (top == NOTHING) | ((k == 0) & (top_p < 1)):  # top-p alone needs the whole mass
        floor = tl.full((TILES,), NOTHING, tl.float32)
    elif k == 0:
        scaled = (guesses - top) * coldness
        score = tl.max(
            tl.where(scaled >= depth, scaled + noise_at(first_key, second_key, tile, lane), NOTHING)
        )
        needed = tl.maximum(score - noise_bound(first_key, second_key, tile), depth)
        floor = top + tl.minimum(needed, 0.0) / coldness
    elif k > 1:
        floor = tl.full((TILES,), 0, tl.float32) + reached_by(guesses, top, k, 0)
    tl.store(own, floor, tile < tiles)


@kernel("rows", "vocab")
def _mark(
    uppers: tl.tensor,
    tops: tl.tensor,
    floors: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    listed: tl.tensor,
    counter: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    tile, tiles = tl.program_id(0), tl.num_programs(0)
    entry = tile * TILE + tl.arange(0, TILE)
    marks = tl.zeros((BLOCK, TILE), tl.int1)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        cell = row.to(tl.int64) * tiles + tile
        floor = tl.load(floors + cell, row < rows, 0.0)
        reaches = (row < rows) & (tl.load(tops + cell, row < rows, NOTHING) >= floor)
        upper = tl.load(
            uppers + cell[:, None] * TILE + tl.arange(0, TILE)[None, :], reaches[:, None], NOTHING
        )
        marked = reaches[:, None] & (upper >= floor[:, None])
        marks |= marked
        # The rescoring raises this by the exact values.
        tl.store(tops + cell, tl.max(tl.where(marked, NOTHING, upper), 1), reaches)
    ones = tl.where(entry < vocab, tl.max(marks.to(tl.int32), 0), 0)
    count = tl.sum(ones)
    if count > 0:
        first = tl.atomic_add(counter, count, sem="relaxed")
        tl.store(listed + first + tl.cumsum(ones, 0) - 1, entry, ones > 0)


def choose(
    settings: Tensor,
    uppers: Tensor,
    tops: Tensor,
    floors: Tensor,
    vocab: int,
    listed: Tensor,
    counter: Tensor,
    block: int,
) -> None:
    """Turn the likely values in `floors` into floors, and list the entries that reach one."""
    rows, tiles = tops.shape
    _aim[(rows,)](settings, floors, tiles, TILES=table_size(tiles), num_warps=8)
    _mark[(tiles,)](
        uppers, tops, floors, rows, vocab, listed, counter, BLOCK=block, num_warps=max(1, block // 8)
    )
