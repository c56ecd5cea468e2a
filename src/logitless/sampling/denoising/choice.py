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
from logitless.kernels.product import LOG2E
from logitless.kernels.softmax import LOWEST, NOTHING
from logitless.kernels.tiles import ceil_div, tiles_for
from logitless.sampling.denoising.podium import enter, one_logit
from logitless.sampling.denoising.screen import RUNG, WORDS, Cells, lane_at
from logitless.sampling.draw_kernels import nan_first, table_size
from logitless.sampling.gumbel_kernels import TILE, noisy
from logitless.sampling.settings import coldness_of, keys_of

_ROUNDING = tl.constexpr(0.2)  # the typical relative error of rounding a logit, in the dtype's epsilons
_SOFT_ROUNDINGS = tl.constexpr(0.7)  # allowed on top, likewise, for the rounding of what is summed
# An entry is certain above a probability that is one of these levels, scaled down for a confident row.
_LEVELS = tl.constexpr(32)
_HIGHEST = tl.constexpr(-6.5)
_FINE = tl.constexpr(16)  # leads are whole numbers, so many to a rung
_FAR = tl.constexpr(2**14)
_NO_LEADS = tl.constexpr((-_FAR.value << 16) | (-_FAR.value & 0xFFFF))
_RAREST = tl.constexpr(-16.0)  # the log of the lowest chance
_FEW_ROWS = tl.constexpr(16.0)
_BUDGET = tl.constexpr(2**24)  # variances are summed as whole shares of it, in any order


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
    row_facts: tl.tensor,
    variances: tl.tensor,
    podium: tl.tensor,
    TILES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """A row's confidence, entropy and budgets, and how far each cell's best leads the argmax and level 0.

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
    rivalry = tl.where(
        most + radius < least_top, NOTHING, (most + radius - least_top) * coldness + 0.501 * RUNG
    )
    both = (_in_fine_steps(rivalry) << 16) | (_in_fine_steps(log_best - confidence) & 0xFFFF)
    tl.store(leads + tile * rows + row, both, live)

    share, log_best = tl.exp(log_best), tl.maximum(log_best, -99.0)
    others = share * tl.maximum(mass - 1, 0.0)
    log_others = tl.log(tl.maximum(tl.minimum(others, share), 1e-30))  # none of them is likelier
    entropy = -tl.sum(share * log_best + others * log_others)
    rounding = share * tl.where(share > 0, best * slope, 0.0) * (coldness * _ROUNDING * epsilon)
    entropy_budget = tl.sum(_squared(rounding * (log_best + entropy))) + 1e-11
    soft_budget = tl.sum(_squared(rounding * (1 - share)) + _squared(share * (_SOFT_ROUNDINGS * epsilon)))
    facts = confidence, entropy, entropy_budget, soft_budget
    for fact in tl.static_range(4):
        tl.store(row_facts + fact * rows + row, facts[fact])
    tl.store(variances + tl.arange(0, 2 * _LEVELS), 0, row == 0)


@triton.jit
def _in_fine_steps(nats: tl.tensor) -> tl.tensor:
    return tl.ceil(tl.minimum(tl.maximum(nan_first(nats) * (_FINE / RUNG), -_FAR), _FAR)).to(tl.int32)


@triton.jit
def _levels() -> tl.tensor:
    step = tl.arange(0, _LEVELS)
    return _HIGHEST - step * (0.1 + 0.0057 * step)


@triton.jit
def _squared(x: tl.tensor) -> tl.tensor:
    return x * x


@kernel("rows")
def _rate_entries(
    leads: tl.tensor,
    rungs: tl.tensor,
    row_facts: tl.tensor,
    rows: tl.tensor,
    entry_leads: tl.tensor,
    variances: tl.tensor,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Each entry's lead on level 0, and the tile's share of both budgets at each level."""
    tile, slot, bit = tl.program_id(0), tl.arange(0, HEIGHT * WORDS), tl.arange(0, 8)[:, None] * 4
    leads, words = leads + tile * rows, rungs + tile.to(tl.int64) * rows * WORDS + slot
    # A thread keeps to one word of every `HEIGHT`-th row, so the loop exchanges nothing.
    lead = tl.full((8, HEIGHT * WORDS), 2 * _RAREST, tl.float32)
    rivalry, for_entropy, for_soft = lead, tl.zeros_like(lead), tl.zeros_like(lead)
    if PTX:  # a line a thread, or each turn would wait for the device's memory
        line = (words - slot + tl.minimum(slot * 32, rows * WORDS - 1)).to(tl.int64)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [line], tl.int32, False, 1
        )
    for first in tl.range(0, rows, HEIGHT, num_stages=1):
        row = first + slot // WORDS
        rung = ((tl.load(words + first * WORDS, row < rows, 0)[None, :] >> bit) & 15).to(tl.float32)
        both = tl.load(leads + row, row < rows, _NO_LEADS)[None, :]
        confidence = tl.load(row_facts + row, row < rows, 0.0)[None, :]
        entropy = tl.load(row_facts + rows + row, row < rows, 0.0)[None, :]
        own = ((both << 16) >> 16) * (RUNG / _FINE) - rung * RUNG
        lead, rivalry = tl.maximum(lead, own), tl.maximum(rivalry, (both >> 16) * (1 / _FINE) - rung)
        squares = tl.exp2(own * (2 * LOG2E) + confidence * (2 * LOG2E))  # of the probabilities
        for_entropy += squares * _squared(own + (confidence + entropy))
        for_soft += squares
    lead = tl.max(tl.reshape(tl.where(rivalry >= 0, tl.maximum(lead, 0.0), lead), (8, HEIGHT, WORDS)), 1)
    tl.store(entry_leads + tile * TILE + lane_at(tl.arange(0, WORDS)[None, :], bit), lead)
    odds = tl.maximum(tl.reshape(tl.exp(-lead), (TILE,))[:, None] * tl.exp(_levels())[None, :] - 1, 0.0)
    each, terms = tl.arange(0, ROWS), (for_entropy, for_soft)
    for kind in tl.static_range(2):
        by_entry = tl.reshape(tl.sum(tl.reshape(terms[kind], (8, HEIGHT, WORDS)), 1), (TILE,))
        budgets = tl.load(row_facts + (2 + kind) * rows + each, each < rows, 0.0)
        # Where few rows hold the budget, stock's error is often far below it by luck, so less is spent.
        allowed = tl.sum(budgets) / (1 + _FEW_ROWS * tl.sum(_squared(budgets / tl.sum(budgets))))
        share = tl.minimum(nan_first(tl.sum(by_entry[:, None] * odds, 0) / allowed), 2.0) * _BUDGET
        tl.atomic_add(variances + kind * _LEVELS + tl.arange(0, _LEVELS), share.to(tl.int64), sem="relaxed")


@kernel("vocab")
def _draw_entries(
    variances: tl.tensor, settings: tl.tensor, vocab: tl.tensor, log_weights: tl.tensor, counts: tl.tensor
) -> None:
    """Turn the leads in `log_weights` into weights, at the highest level that is within both budgets."""
    tile, own = tl.program_id(0), variances + tl.arange(0, _LEVELS)
    fits = tl.maximum(tl.load(own), tl.load(own + _LEVELS)) <= _BUDGET
    entry = tile * TILE + tl.arange(0, TILE)
    lead = tl.load(log_weights + entry) - tl.max(tl.where(fits, _levels(), LOWEST))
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
    head: Head, hidden: Tensor, settings: Tensor, cells: Cells, podium: Tensor, length: Tensor, most_rows: int
) -> Listed:
    (_, rows, tiles), shapes = cells.facts.shape, tiles_for(hidden.device)
    table, group, new = table_size(tiles), 8, settings.new_empty
    leads, counts = new(tiles, rows, dtype=torch.int32), new(tiles, dtype=torch.int32)
    row_facts, variances = new(4, rows), new(2 * _LEVELS.value, dtype=torch.int64)
    by_entry, listed = (
        new(tiles * TILE.value),
        Listed(counts.new_empty(head.vocab), new(head.vocab), length),
    )
    _appraise[(rows,)](
        *(cells.facts, settings, head.weight, hidden, rows, head.vocab, head.dim, *head[1:4]),
        *(torch.finfo(hidden.dtype).eps, leads, row_facts, variances, podium),
        TILES=table,
        PTX=shapes.ptx,
        num_warps=8,
    )
    _rate_entries[(tiles,)](
        *(leads, cells.rungs, row_facts, rows, by_entry, variances),
        ROWS=most_rows,
        HEIGHT=shapes.row_elements // 1024,
        PTX=shapes.ptx,
    )
    _draw_entries[(tiles,)](variances, settings, head.vocab, by_entry, counts, num_warps=1)
    _list_entries[(ceil_div(tiles, group),)](by_entry, counts, tiles, *listed, TILES=table, GROUP=group)
    return listed
