"""Which entries of a canvas get exact logits.

An entry that could be some row's argmax or draw is certain. The rest are drawn with a chance that follows
their largest probability over the rows, and count for its inverse, so that a row's sums are unbiased. The
chances are the lowest whose variance fits the error budgets; where none does, every entry is listed.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.noise import uniform
from logitless.kernels.product import to_logits
from logitless.kernels.softmax import LOWEST, NOTHING
from logitless.kernels.tiles import tiles_for
from logitless.sampling.denoising.screen import RUNG, Cells
from logitless.sampling.draw_kernels import EVERYTHING, nan_first, table_size
from logitless.sampling.gumbel_kernels import TILE, noise_bound, noisy
from logitless.sampling.settings import coldness_of, filters_of, keys_of

# Root-mean-square errors allowed, relative to the canvas's entropies and soft embeddings.
BUDGETS = [0.003, 0.006]
# An entry is certain above a probability that is one of these levels, scaled down for a confident row.
_LEVELS = tl.constexpr(16)
_HIGHEST = tl.constexpr(-7.0)
_SPACING = tl.constexpr(0.5)
_RAREST = tl.constexpr(-16.0)  # the log of the lowest chance


class Listed(NamedTuple):
    entries: Tensor  # rising ids
    log_weights: Tensor
    count: Tensor


@triton.jit
def _least_logit(
    weight: tl.tensor,
    hidden: tl.tensor,
    dim: tl.tensor,
    entry: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
) -> tl.tensor:
    """At most the entry's logit, in whatever order that is summed."""
    products = tl.zeros((4096,), tl.float32)
    sizes = products
    for start in range(0, dim, 4096):
        k = start + tl.arange(0, 4096)
        product = tl.load(weight + entry.to(tl.int64) * dim + k, k < dim, 0.0).to(tl.float32) * tl.load(
            hidden + k, k < dim, 0.0
        )
        products, sizes = products + product, sizes + tl.abs(product)
    rounding = tl.sum(sizes) * (dim * 1.25 + 128) * 2**-23
    return to_logits(tl.sum(products) - tl.where(scale < 0, -rounding, rounding), entry, bias, scale, softcap)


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
    variances: tl.tensor,
    TILES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Overwrites a cell's facts with its best's lead over what a proof needs, and a log-probability."""
    row, tile, tiles = tl.program_id(0), tl.arange(0, TILES), tl.cdiv(vocab, TILE)
    cell, live, hidden = cells + row * tiles + tile, tile < tiles, hidden + row * dim
    best, mass = tl.load(cell, live, LOWEST), tl.load(cell + rows * tiles, live, 0.0)
    radius = tl.load(cell + 2 * rows * tiles, live, 0.0)
    coldness, greedy = coldness_of(settings, row), filters_of(settings, row)[0] == 1
    first_key, second_key = keys_of(settings, row)
    entry = tl.minimum(tile * TILE + (best.to(tl.int32, bitcast=True) & (TILE - 1)), vocab - 1)
    top = tl.max(best)
    scaled = (best - top) * coldness

    likeliest = tl.min(tl.where(best == top, entry, vocab - 1))
    scores = noisy(scaled, first_key, second_key, tile, entry % TILE, PTX)
    luckiest = tl.min(tl.where(scores == tl.max(scores), entry, vocab - 1))
    least_top = _least_logit(weight, hidden, dim, likeliest, bias, scale, softcap)
    least_score = (_least_logit(weight, hidden, dim, luckiest, bias, scale, softcap) - top) * coldness
    least_score = noisy(least_score, first_key, second_key, luckiest // TILE, luckiest % TILE, PTX)
    needed = tl.where(greedy, EVERYTHING, least_score - noise_bound(first_key, second_key, tile, PTX))
    proof = (
        (best + radius - top) * coldness
        - tl.minimum(needed, (least_top - top) * coldness)
        + (0.5 * RUNG + 1e-3)
    )
    tl.store(cell, nan_first(proof + mass * 0.0), live)  # what is not finite bounds nothing

    leads = tl.exp(scaled)
    total = tl.sum(leads * mass)
    log_leads, masses, leads = scaled - tl.log(total), leads * mass / total, leads / total
    confidence = 0.5 * tl.log(tl.maximum(1 - 1 / total, 1e-4))
    tl.store(cell + rows * tiles, log_leads - confidence, live)
    entropy = -tl.sum(masses * tl.maximum(log_leads, -99.0))  # a little under the truth
    own = variances + row * (2 * _LEVELS + 2)
    level = _HIGHEST - _SPACING * tl.arange(0, _LEVELS) + confidence
    limit = tl.exp(level)[:, None]
    # At most the sum of p**2 * (1 / chance - 1): a cell's other entries are no likelier than its best.
    others, lead = tl.maximum(masses - leads, 0.0)[None, :], leads[None, :]
    variance = tl.sum(lead * tl.maximum(limit - lead, 0.0) + tl.minimum(others, TILE * limit) * limit, 1)
    tl.store(own + tl.arange(0, _LEVELS), variance * (1 - level - entropy) * (1 - level - entropy))
    tl.store(own + _LEVELS + tl.arange(0, _LEVELS), variance)
    tl.store(own + 2 * _LEVELS, entropy * entropy + 1e-6)
    tl.store(own + 2 * _LEVELS + 1, tl.sum(leads * leads))


@kernel("rows")
def _pick_level(
    variances: tl.tensor,
    rows: tl.tensor,
    entropy_budget: tl.tensor,
    soft_budget: tl.tensor,
    level: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    row, step = tl.arange(0, ROWS)[:, None], tl.arange(0, _LEVELS)
    own, fits = variances + row * (2 * _LEVELS + 2), step >= 0
    for kind in tl.static_range(2):
        budget = entropy_budget if kind == 0 else soft_budget
        size = tl.sum(tl.load(own + 2 * _LEVELS + kind, row < rows, 0.0))
        fits &= (
            tl.sum(tl.load(own + kind * _LEVELS + step[None, :], row < rows, 0.0), 0)
            <= budget * budget * size
        )
    tl.store(level, tl.max(tl.where(fits, _HIGHEST - _SPACING * step, NOTHING)))


@kernel("rows", "vocab")
def _draw_entries(
    cells: tl.tensor,
    rungs: tl.tensor,
    level: tl.tensor,
    settings: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    log_weights: tl.tensor,
    counts: tl.tensor,
    HEIGHT: tl.constexpr,
) -> None:
    tile, tiles, pair = tl.program_id(0), tl.num_programs(0), tl.arange(0, TILE // 2)
    even = tl.full((HEIGHT, TILE // 2), NOTHING, tl.float32)
    odd = even
    for start in range(0, rows, HEIGHT):
        row = tl.minimum(start + tl.arange(0, HEIGHT), rows - 1)[:, None]
        cell = cells + row * tiles + tile
        lead = tl.maximum(tl.load(cell), nan_first(tl.load(cell + rows * tiles) - tl.load(level)))
        both = tl.load(rungs + (tile.to(tl.int64) * rows + row) * (TILE // 2) + pair[None, :]).to(tl.int32)
        even = tl.maximum(even, lead - (both & 15).to(tl.float32) * RUNG)
        odd = tl.maximum(odd, lead - (both >> 4).to(tl.float32) * RUNG)
    entry = tile * TILE + tl.arange(0, TILE)
    log_chance = tl.minimum(tl.maximum(tl.interleave(tl.max(even, 0), tl.max(odd, 0)), _RAREST), 0.0)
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


def choose(head: Head, hidden: Tensor, settings: Tensor, cells: Cells, most_rows: int) -> Listed:
    _, rows, tiles = cells.facts.shape
    table, group = table_size(tiles), 8
    variances, level = settings.new_empty(rows, 2 * _LEVELS.value + 2), settings.new_empty(1)
    drawn_weights, counts = (
        settings.new_empty(tiles * TILE.value),
        settings.new_empty(tiles, dtype=torch.int32),
    )
    listed = Listed(counts.new_empty(head.vocab), settings.new_empty(head.vocab), counts.new_empty(1))
    _appraise[(rows,)](
        *(cells.facts, settings, head.weight, hidden, rows, head.vocab, head.dim, *head[1:4], variances),
        TILES=table,
        PTX=tiles_for(hidden.device).ptx,
        num_warps=8,
    )
    _pick_level[(1,)](variances, rows, *BUDGETS, level, ROWS=most_rows, num_warps=8)
    _draw_entries[(tiles,)](
        *cells, level, settings, rows, head.vocab, drawn_weights, counts, HEIGHT=32, num_warps=4
    )
    _list_entries[(triton.cdiv(tiles, group),)](
        drawn_weights, counts, tiles, *listed, TILES=table, GROUP=group, num_warps=4
    )
    return listed
