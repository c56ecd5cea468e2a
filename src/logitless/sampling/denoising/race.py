"""The draw. Upper bounds on the logits leave a few entries that could win, and those get exact ones.

The bounds come from the screen's rungs or, without a screen, from a slice's rounded probabilities.
"""

import triton
import triton.language as tl

from logitless.kernels.launch import kernel
from logitless.kernels.softmax import NOTHING
from logitless.sampling.denoising.exact import FACTS, LIFT, LOG_MASS, TOP
from logitless.sampling.denoising.podium import enter, one_logit, score_to_beat
from logitless.sampling.denoising.screen import RUNG, WORDS, place_of
from logitless.sampling.draw_kernels import EVERYTHING
from logitless.sampling.gumbel_kernels import TILE, noise_bound, noisy
from logitless.sampling.search import LAST, list_tiles
from logitless.sampling.settings import coldness_of, filters_of, keys_of

GROUP = tl.constexpr(128)
_SWEEP = tl.constexpr(8)


@triton.jit
def _widened(coded: tl.tensor, radius: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """An upper bound on a logit. The cap shrinks its radius, the more the higher it lies."""
    if softcap is not None:
        ratio = tl.minimum(tl.maximum(coded / softcap, 0.0), 1.0)
        radius *= tl.where(2 * radius < softcap, 1 - ratio * ratio, 1.0)  # so that it rises with `coded`
    return coded + radius


@kernel("rows", "vocab", "first", "tiles")
def race(
    cells: tl.tensor,
    rungs: tl.tensor,
    probabilities: tl.tensor,
    running: tl.tensor,
    first: tl.tensor,
    tiles: tl.tensor,
    settings: tl.tensor,
    weight: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    scratch: tl.tensor,
    podium: tl.tensor,
    SLICE: tl.constexpr,
    COLS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """`tiles` tiles from entry `first` on. A program answers for `GROUP` of them."""
    row, group, groups = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    coldness, best = coldness_of(settings, row), score_to_beat(podium + row)
    first_key, second_key = keys_of(settings, row)
    own, lane = group + tl.arange(0, GROUP) * groups, tl.arange(0, TILE)[None, :]  # likely ids are neighbours
    if rungs is not None:
        cells += row * tiles
        radii = cells + rows * tiles
        tops = _widened(
            tl.load(cells + own, own < tiles, NOTHING), tl.load(radii + own, own < tiles, 0.0), softcap
        )
    else:
        tops = tl.load(cells + row * (SLICE // COLS) + own // (COLS // TILE), own < tiles, NOTHING)
        lse = tl.load(running + row * FACTS + TOP) * coldness + tl.load(running + row * FACTS + LOG_MASS)
    slack = tl.abs(best) * 2**-18
    promise = tops * coldness + noise_bound(first_key, second_key, first // TILE + own, PTX) + slack
    racing = (filters_of(settings, row)[0] != 1) & (tl.abs(best) < EVERYTHING)
    listed = scratch + (row * groups + group) * GROUP
    count = list_tiles(listed, racing & (own < tiles) & (promise >= best))
    for start in range(0, count, _SWEEP):
        slot = start + tl.arange(0, _SWEEP)[:, None]
        own_tile = group + tl.load(listed + tl.minimum(slot, count - 1)) * groups
        if rungs is not None:
            word, bit = place_of(lane)
            rung = (tl.load(rungs + (own_tile.to(tl.int64) * rows + row) * WORDS + word) >> bit) & 15
            below = tl.maximum(rung - 0.501, 0.0) * (RUNG / coldness)
            upper = _widened(tl.load(cells + own_tile) - below, tl.load(radii + own_tile), softcap) * coldness
        else:  # rounded twice, and perhaps to a subnormal
            rounded = tl.load(probabilities + row * SLICE + own_tile * TILE + lane).to(tl.float32)
            upper = lse + tl.log((rounded * (1 + 2**-6) + 2**-24) * (1 / LIFT))
        tile = first // TILE + own_tile
        ids = tile * TILE + lane
        bounds = noisy(upper + slack, first_key, second_key, tile, lane, PTX)
        bounds = tl.where((slot < count) & (ids < vocab), bounds, NOTHING)
        lead, entry = tl.max(bounds), -1
        while lead >= best:  # by falling bound, then rising id
            entry = tl.min(tl.where((bounds == lead) & (ids > entry), ids, LAST))
            if entry == LAST:
                lead, entry = tl.max(tl.where(bounds < lead, bounds, NOTHING)), -1
            else:
                logit = one_logit(weight, hidden + row * dim, dim, entry, bias, scale, softcap)[0]
                score = noisy(logit * coldness, first_key, second_key, entry // TILE, entry % TILE, PTX)
                if score >= best:
                    enter(podium + row, score, entry, True)
                    best = score
