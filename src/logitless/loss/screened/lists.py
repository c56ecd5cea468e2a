"""Turning a table of norms into one list of rows for each of its lines.

A candidate of weight `a` is drawn with probability `min(1, a / cut)` and then counts for the inverse of
that. This is unbiased, has the least variance for its number of draws, and the variance is the sum of
`a * (cut - a)` over the candidates below the cut.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.noise import uniform
from logitless.kernels.product import ROWS
from logitless.kernels.tiles import tiles_for

CERTAIN = 255  # the byte of an overflowed norm, also written where a pair must be drawn
_CERTAIN = tl.constexpr(CERTAIN)
_BINS = tl.constexpr(256)
_HIGHEST_LEVEL = tl.constexpr(100.0)


class Candidates(NamedTuple):
    """A candidate's squared weight is its norm in the table times two to the power of both gains."""

    table: Tensor  # [lists, candidates] exponent bytes
    rows: Tensor  # [candidates] what a drawn candidate is listed as
    candidate_gain: Tensor  # [candidates]
    list_gain: Tensor  # [lists]


class Lists(NamedTuple):
    """Lists cut into pieces of 128 rows; a list's last piece is filled up with -1."""

    rows: Tensor  # [pieces * 128]
    boosts: Tensor  # [pieces * 128] the inverse probability
    first_piece: Tensor  # [lists]
    counts: Tensor  # [lists]


@triton.jit
def _levels(
    table: tl.tensor, candidate_gain: tl.tensor, list_gain: tl.tensor, width: tl.tensor, c: tl.tensor
) -> tl.tensor:
    """The base-2 logarithm of the squared weights of this program's candidates `c`."""
    line = tl.program_id(0)
    byte = tl.load(table + line.to(tl.int64) * width + c, c < width, 0)
    norm = tl.where(byte == _CERTAIN, 1e30, byte.to(tl.float32) - 126.5)
    gain = tl.load(candidate_gain + c, c < width, float("-inf")) + tl.load(list_gain + line)
    return tl.minimum(norm + gain, _HIGHEST_LEVEL)


@triton.jit
def _survey(
    table: tl.tensor,
    candidate_gain: tl.tensor,
    list_gain: tl.tensor,
    width: tl.tensor,
    fewest: tl.tensor,
    moments: tl.tensor,
    highest_cuts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    histogram = tl.zeros((_BINS,), tl.int32)
    for start in range(0, width, BLOCK):
        levels = _levels(table, candidate_gain, list_gain, width, start + tl.arange(0, BLOCK))
        histogram += tl.histogram(tl.maximum(levels + 127, 0.0).to(tl.int32), _BINS)
    bins = tl.arange(0, _BINS)
    counts = tl.where(bins > 0, histogram, 0).to(tl.float32)
    weight = tl.exp2(tl.minimum(bins - 126.5, _HIGHEST_LEVEL) / 2)
    first_moment = tl.cumsum(counts * weight)
    line = moments + tl.program_id(0) * 2 * _BINS
    tl.store(line + bins, first_moment)
    tl.store(line + _BINS + bins, tl.cumsum(counts * weight * weight))
    # The expected count is the least, over the bins, of those above plus `first_moment / cut`.
    missing = fewest - (tl.sum(counts) - tl.cumsum(counts))
    tl.store(highest_cuts + tl.program_id(0), tl.min(tl.where(missing > 0, first_moment / missing, 1e30)))


@triton.jit(do_not_specialize=["capacity", "random"])
def _draw(
    table: tl.tensor,
    candidate_gain: tl.tensor,
    list_gain: tl.tensor,
    width: tl.tensor,
    names: tl.tensor,
    cuts: tl.tensor,
    random: tl.tensor,
    seed: tl.tensor,
    first_pieces: tl.tensor,
    capacity: tl.tensor,
    rows: tl.tensor,
    boosts: tl.tensor,
    counts: tl.tensor,
    variances: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    line = tl.program_id(0)
    cut, key, first = tl.load(cuts + line), tl.load(seed), tl.load(first_pieces + line).to(tl.int64) * ROWS
    count, variance = 0, tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        c = start + tl.arange(0, BLOCK)
        weight = tl.exp2(_levels(table, candidate_gain, list_gain, width, c) / 2)
        drawn = weight > cut * tl.where(random != 0, uniform(key, line, c), 1.0)
        variance += weight * tl.maximum(cut - weight, 0.0)
        if capacity > 0:
            slot = count + tl.cumsum(drawn.to(tl.int32)) - 1
            kept = drawn & (slot < capacity)
            tl.store(rows + first + slot, tl.load(names + c, c < width), kept)
            tl.store(boosts + first + slot, tl.maximum(cut / weight, 1.0), kept & (random != 0))
        count += tl.sum(drawn.to(tl.int32))
    slot = count + tl.arange(0, ROWS)
    tl.store(rows + first + slot, -1, slot < tl.minimum(tl.cdiv(count, ROWS) * ROWS, capacity))
    tl.store(counts + line, count)
    tl.store(variances + line, tl.sum(variance))


def _launch_options(table: Tensor) -> dict[str, int]:
    return {"BLOCK": min(tiles_for(table.device).row_elements, 8192), "num_warps": 16}


def cuts_within(candidates: Candidates, variance: Tensor, fewest: int) -> Tensor:
    """Each list's cut: the highest that keeps the total variance, and about `fewest` draws a list."""
    table, _, candidate_gain, list_gain = candidates
    moments, highest = list_gain.new_empty(len(table), 2, _BINS.value), torch.empty_like(list_gain)
    _survey[(len(table),)](
        table,
        candidate_gain,
        list_gain,
        table.shape[1],
        float(fewest),
        moments,
        highest,
        **_launch_options(table),
    )
    # The variance is the greatest, over the bins, of `cut * first - second`.
    first, second = moments.sum(0)
    return torch.minimum(highest, ((variance + second) / first.clamp(min=1e-30)).min())


def _run(candidates: Candidates, cuts: Tensor, seed: Tensor | None, out: Lists, capacity: int) -> Tensor:
    table, names, candidate_gain, list_gain = candidates
    variances = torch.empty_like(cuts)
    _draw[(len(table),)](
        *(table, candidate_gain, list_gain, table.shape[1], names, cuts),
        *(int(seed is not None), names if seed is None else seed),
        *(out.first_piece, capacity, out.rows, out.boosts, out.counts, variances),
        **_launch_options(table),
    )
    return variances


def count_draws(candidates: Candidates, cuts: Tensor, seed: Tensor) -> tuple[Tensor, Tensor]:
    """The length of each list that `draw` will make, and each one's variance."""
    counts = torch.empty_like(cuts, dtype=torch.int32)
    return counts, _run(candidates, cuts, seed, Lists(counts, cuts, counts, counts), capacity=0)


def draw(candidates: Candidates, cuts: Tensor, seed: Tensor, first_piece: Tensor, pieces: int) -> Lists:
    rows = first_piece.new_empty(pieces * ROWS.value)
    out = Lists(rows, cuts.new_empty(len(rows)), first_piece, torch.empty_like(first_piece))
    _run(candidates, cuts, seed, out, capacity=candidates.table.shape[1])
    return out


def above(candidates: Candidates, cut: Tensor, capacity: int) -> Lists:
    """Exactly the candidates above `cut`. A list whose count exceeds `capacity` is cut short."""
    lists, pieces = len(candidates.table), capacity // ROWS.value
    first_piece = torch.arange(0, lists * pieces, pieces, dtype=torch.int32, device=cut.device)
    cuts = cut.repeat(lists)
    out = Lists(first_piece.new_empty(lists * capacity), cuts, first_piece, torch.empty_like(first_piece))
    _run(candidates, cuts, None, out, capacity)
    return out
