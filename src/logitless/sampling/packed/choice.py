"""Which entries to rescore: those whose upper bound reaches what the draw will likely depend on.

Nothing here bears on correctness. The draw checks that all it used was exact, and else asks for every logit.
"""

import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.softmax import LOWEST, NOTHING
from logitless.kernels.tiles import tiles_for
from logitless.sampling.draw_kernels import EVERYTHING, table_size
from logitless.sampling.gumbel_kernels import TILE, noise_bound, noisy
from logitless.sampling.layout import block_for
from logitless.sampling.packed.tally import LISTED, resting
from logitless.sampling.search import reached_by
from logitless.sampling.settings import coldness_of, filters_of, keys_of


@kernel("tiles")
def _aim(
    counters: tl.tensor,
    settings: tl.tensor,
    floors: tl.tensor,
    tiles: tl.tensor,
    TILES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    if resting(counters):
        return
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
            noisy(tl.where(scaled >= depth, scaled, NOTHING), first_key, second_key, tile, lane, PTX)
        )
        needed = tl.maximum(score - noise_bound(first_key, second_key, tile, PTX), depth)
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
    counters: tl.tensor,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    if resting(counters):
        return
    tile, tiles, lane = tl.program_id(0), tl.num_programs(0), tl.arange(0, TILE)
    marks = tl.zeros((TILE,), tl.int64)
    for start in tl.static_range(0, BLOCK, HEIGHT):
        bit = tl.arange(0, HEIGHT)[:, None]
        cell, live = (start + bit) * tiles + tile, start + bit < rows
        floor = tl.load(floors + cell, live, EVERYTHING)
        reaches = tl.load(tops + cell, live, NOTHING) >= floor
        upper = tl.load(uppers + cell * TILE + lane[None, :], reaches, NOTHING)
        marks |= tl.sum(tl.where(upper >= floor, 1 << bit, 0), 0).to(tl.uint32).to(tl.int64) << start
        # The rescoring raises this by the exact values.
        tl.store(tops + cell, tl.max(tl.where(upper >= floor, NOTHING, upper), 1, keep_dims=True), reaches)
    entry = tile * TILE + lane
    ones = ((marks != 0) & (entry < vocab)).to(tl.int32)
    count = tl.sum(ones)
    if count > 0:
        place = tl.atomic_add(counters + LISTED, count, sem="relaxed") + tl.cumsum(ones, 0) - 1
        tl.store(listed + place, entry, ones > 0)
        tl.store(listed + vocab + place, marks, ones > 0)


def choose(
    settings: Tensor,
    uppers: Tensor,
    tops: Tensor,
    floors: Tensor,
    listed: Tensor,
    counters: Tensor,
) -> None:
    """Turn the likely values in `floors` into floors, and list the entries that reach one.

    `listed` is int64 `[2, vocab]`: the entries, in any order, and for each a bit for every row that wants it.
    """
    (rows, tiles), ptx = tops.shape, tiles_for(tops.device).ptx
    block = block_for(rows)
    _aim[(rows,)](counters, settings, floors, tiles, TILES=table_size(tiles), PTX=ptx, num_warps=8)
    _mark[(tiles,)](
        *(uppers, tops, floors, rows, listed.shape[1], listed, counters),
        BLOCK=block,
        HEIGHT=min(block, 32),
    )
