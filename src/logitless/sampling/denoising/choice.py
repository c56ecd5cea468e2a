"""Which entries of a canvas get exact logits.

An entry that could be some row's argmax is certain. The rest are drawn with a chance that follows their
largest probability over the rows, and count for its inverse, so that a row's sums are unbiased. The chances
are the lowest whose variance is under what stock's rounding of the logits would cause; where none is, every
entry is listed.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.noise import uniform
from logitless.kernels.softmax import LOWEST, NOTHING
from logitless.kernels.tiles import ceil_div, tiles_for
from logitless.sampling.denoising.podium import enter, one_logit
from logitless.sampling.denoising.screen import RUNG, Cells
from logitless.sampling.draw_kernels import nan_first, table_size
from logitless.sampling.gumbel_kernels import TILE, noisy
from logitless.sampling.settings import coldness_of, keys_of

_ROUNDING = tl.constexpr(0.2)  # the typical relative error of rounding a logit, in the dtype's epsilons
_SOFT_ROUNDINGS = tl.constexpr(1.3)  # allowed on top, likewise, as the bound on its variance is loose
# An entry is certain above a probability that is one of these levels, scaled down for a confident row.
_LEVELS = tl.constexpr(16)
_HIGHEST = tl.constexpr(-6.5)
_FINE = tl.constexpr(16)  # leads are whole numbers, so many to a rung
_FAR = tl.constexpr(2**14)
_RAREST = tl.constexpr(-16.0)  # the log of the lowest chance


class Listed(NamedTuple):
    entries: Tensor  # rising ids
    log_weights: Tensor
    length: Tensor


@kernel("rows", "vocab")
def _appraise(
    cells: tl.tensor,
    settings: tl.tensor,
    weight: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    epsilon: tl.tensor,
    leads: tl.tensor,
    excesses: tl.tensor,
    podium: tl.tensor,
    TILES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Each level's variances less their budgets, and how far each cell's best leads the argmax and level 0.

    A cell's first facts become bounds on its coded logits and their errors. A likely winner takes the podium.
    """
    row, tile, tiles = tl.program_id(0), tl.arange(0, TILES), tl.cdiv(vocab, TILE)
    cell, live, hidden = cells + row * tiles + tile, tile < tiles, hidden + row * dim
    best, mass = tl.load(cell, live, LOWEST), tl.load(cell + rows * tiles, live, 0.0)
    # Neither of these is finite where something was not, and then bounds nothing.
    most = nan_first(best + tl.abs(best) * 2**-13 + mass * 0.0)
    radius, slope = nan_first(tl.abs(scale) * tl.load(cell + 2 * rows * tiles, live, 0.0)), 1.0
    if softcap is not None:
        most, ratio = most + softcap * 2**-10, tl.minimum(_squared(best / softcap), 1.0)
        slope = (1 - ratio) * (1 + ratio / 3)  # of the cap, times the uncapped logit over the capped
    coldness, top = coldness_of(settings, row), tl.max(best)
    first_key, second_key = keys_of(settings, row)
    entry = tl.minimum(tile * TILE + (best.to(tl.int32, bitcast=True) & (TILE - 1)), vocab - 1)
    scaled = (best - top) * coldness

    scores = noisy(scaled, first_key, second_key, tile, entry % TILE, PTX)
    luckiest = tl.min(tl.where(scores == tl.max(scores), entry, vocab - 1))
    likeliest = tl.min(tl.where(best == top, entry, vocab - 1))
    least_top = one_logit(weight, hidden, dim, likeliest, bias, scale, softcap)[1]
    logit = one_logit(weight, hidden, dim, luckiest, bias, scale, softcap)[0]
    enter(
        podium + row,
        noisy(logit * coldness, first_key, second_key, luckiest // TILE, luckiest % TILE, PTX),
        luckiest,
        False,
    )
    tl.store(cell, most, live)
    tl.store(cell + rows * tiles, radius, live)

    total = tl.sum(tl.exp(scaled) * mass)
    log_best, confidence = scaled - tl.log(total), 0.5 * tl.log(tl.maximum(1 - 1 / total, 1e-4))
    rivalry = (most + radius - least_top) * coldness + 0.501 * RUNG
    both = (_in_fine_steps(rivalry) << 16) | (_in_fine_steps(log_best - confidence) & 0xFFFF)
    tl.store(leads + tile * rows + row, both, live)

    share, log_best = tl.exp(log_best), tl.maximum(log_best, -99.0)
    others = share * tl.maximum(mass - 1, 0.0)
    log_others = tl.log(tl.maximum(tl.minimum(others, share), 1e-30))  # none of them is likelier
    entropy = -tl.sum(share * log_best + others * log_others)
    rounding = share * tl.where(share > 0, best * slope, 0.0) * (coldness * _ROUNDING * epsilon)
    entropy_budget = tl.sum(_squared(rounding * (log_best + entropy))) + 1e-11
    soft_budget = tl.sum(_squared(rounding * (1 - share)) + _squared(share * (_SOFT_ROUNDINGS * epsilon)))
    level = _levels() + confidence
    # At most the sum of p**2 * (1 / chance - 1).
    limit, others, share = tl.exp(level)[:, None], others[None, :], share[None, :]
    variance = tl.sum(share * tl.maximum(limit - share, 0.0) + tl.minimum(others, TILE * limit) * limit, 1)
    own = excesses + row * (2 * _LEVELS) + tl.arange(0, _LEVELS)
    tl.store(own, variance * _squared(1 - level - entropy) - entropy_budget)
    tl.store(own + _LEVELS, variance - soft_budget)


@triton.jit
def _in_fine_steps(nats: tl.tensor) -> tl.tensor:
    return tl.ceil(tl.minimum(tl.maximum(nan_first(nats) * (_FINE / RUNG), -_FAR), _FAR)).to(tl.int32)


@triton.jit
def _levels() -> tl.tensor:
    step = tl.arange(0, _LEVELS)
    return _HIGHEST - step * (0.2 + 0.025 * step)


@triton.jit
def _squared(x: tl.tensor) -> tl.tensor:
    return x * x


@kernel("rows")
def _pick_level(excesses: tl.tensor, rows: tl.tensor, level: tl.tensor, ROWS: tl.constexpr) -> None:
    row, step = tl.arange(0, ROWS)[:, None], tl.arange(0, _LEVELS)
    own = excesses + row * (2 * _LEVELS) + step[None, :]
    fits = (tl.sum(tl.load(own, row < rows, 0.0), 0) <= 0) & (
        tl.sum(tl.load(own + _LEVELS, row < rows, 0.0), 0) <= 0
    )
    tl.store(level, tl.min(tl.where(fits, _in_fine_steps(-_levels()), 2 * _FAR)))


@kernel("rows", "vocab")
def _draw_entries(
    leads: tl.tensor,
    rungs: tl.tensor,
    level: tl.tensor,
    settings: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    log_weights: tl.tensor,
    counts: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    tile, word = tl.program_id(0), tl.arange(0, TILE // 8)
    row = tl.minimum(tl.arange(0, ROWS), rows - 1)
    eights = tl.load(
        rungs.to(tl.pointer_type(tl.int32)) + (tile.to(tl.int64) * rows + row[:, None]) * (TILE // 8) + word
    )
    both = tl.load(leads + tile * rows + row)
    cell_leads = tl.maximum(both >> 16, ((both << 16) >> 16) + tl.load(level))
    entry = tile * TILE + tl.arange(0, TILE)
    for turn in tl.static_range(8):  # the store puts them in order
        most = tl.max(cell_leads[:, None] - ((eights >> 4 * turn) & 15) * _FINE, 0)
        tl.store(log_weights + tile * TILE + word * 8 + turn, most * (RUNG / _FINE))
    tl.debug_barrier()
    lead = tl.load(log_weights + entry)
    log_chance = tl.minimum(tl.maximum(lead, _RAREST), 0.0)
    # One uniform number a tile spaces its draws evenly, which steadies the sums.
    chance = tl.where(log_chance < 0, (tl.exp(log_chance) * 2**23 + 0.5).to(tl.int32), 2**23)
    offset = (uniform(keys_of(settings, 0)[0], tile, tile) * (2**23 - 1)).to(tl.int32)
    reached = tl.cumsum(chance, 0) + offset
    drawn = (reached >> 23 != (reached - chance) >> 23) & (entry < vocab)
    tl.store(log_weights + entry, tl.where(drawn, -log_chance, NOTHING))
    tl.store(counts + tile, tl.sum(drawn.to(tl.int32)))


@kernel("tiles")
def _list_entries(
    drawn_weights: tl.tensor,
    counts: tl.tensor,
    tiles: tl.tensor,
    entries: tl.tensor,
    log_weights: tl.tensor,
    count: tl.tensor,
    TILES: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    tile, first = tl.arange(0, TILES), tl.program_id(0) * GROUP
    entry = first * TILE + tl.arange(0, GROUP * TILE)
    log_weight = tl.load(drawn_weights + entry, entry < tiles * TILE, NOTHING)
    drawn = log_weight > NOTHING
    end = tl.sum(tl.load(counts + tile, tile < first, 0)) + tl.cumsum(drawn.to(tl.int32), 0)
    tl.store(entries + end - 1, entry, drawn)
    tl.store(log_weights + end - 1, log_weight, drawn)
    tl.store(count, tl.max(end), first + GROUP >= tiles)


def choose(
    head: Head, hidden: Tensor, settings: Tensor, cells: Cells, podium: Tensor, most_rows: int
) -> Listed:
    _, rows, tiles = cells.facts.shape
    table, group = table_size(tiles), 8
    leads = settings.new_empty(tiles, rows, dtype=torch.int32)
    excesses, level = settings.new_empty(rows, 2 * _LEVELS.value), leads.new_empty(1)
    drawn_weights, counts = (
        settings.new_empty(tiles * TILE.value),
        settings.new_empty(tiles, dtype=torch.int32),
    )
    listed = Listed(counts.new_empty(head.vocab), settings.new_empty(head.vocab), counts.new_empty(1))
    _appraise[(rows,)](
        *(cells.facts, settings, head.weight, hidden, rows, head.vocab, head.dim, *head[1:4]),
        *(torch.finfo(hidden.dtype).eps, leads, excesses, podium),
        TILES=table,
        PTX=tiles_for(hidden.device).ptx,
        num_warps=8,
    )
    _pick_level[(1,)](excesses, rows, level, ROWS=most_rows, num_warps=8)
    _draw_entries[(tiles,)](
        leads, cells.rungs, level, settings, rows, head.vocab, drawn_weights, counts, ROWS=most_rows
    )
    _list_entries[(ceil_div(tiles, group),)](
        drawn_weights, counts, tiles, *listed, TILES=table, GROUP=group, num_warps=4
    )
    return listed
