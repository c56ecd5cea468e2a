"""Turning a table of norms into one list of rows for each of its lines.

A candidate of weight `a` is drawn with probability `min(1, a / cut)` and then counts for the inverse of
that. This is unbiased, has the least variance for its number of draws, and the variance is the sum of
`a * (cut - a)` over the candidates below the cut.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.noise import uniform
from logitless.kernels.product import ROWS
from logitless.kernels.tiles import ceil_div

CERTAIN = tl.constexpr(255)  # the byte of an overflowed norm, also written where a pair must be drawn
LIST_PIECE_BYTES = 8 * ROWS.value + 4
_BINS = tl.constexpr(256)
_SEGMENT = tl.constexpr(4096)
_WORDS = tl.constexpr(_SEGMENT.value // 32)
_STRIDE = tl.constexpr(512)


class Candidates(NamedTuple):
    """A candidate's weight is its norm in the table times both gains."""

    table: Tensor  # [lists, candidates] exponent bytes of squared norms
    rows: Tensor  # [candidates] what a drawn candidate is listed as
    candidate_gain: Tensor  # [candidates]
    list_gain: Tensor  # [lists]


class Budget(NamedTuple):
    """The highest cut that keeps the variance within `energy * share` and each list at about `fewest`."""

    energy: Tensor
    share: float
    fewest: float
    seed: Tensor


class Threshold(NamedTuple):
    """No draws: every candidate from `first` on whose squared norm reaches its list's gain."""

    first: int


class Chosen(NamedTuple):
    """For each list, or for each segment of its candidates."""

    cuts: Tensor
    lengths: Tensor
    counts: Tensor
    words: Tensor  # a bit for each candidate
    variances: Tensor


class Lists(NamedTuple):
    """Lists cut into pieces of 128 rows. Negative rows fill up each list's last piece."""

    rows: Tensor  # [pieces * 128]
    boosts: Tensor  # [pieces * 128] the inverse probability
    list_of_piece: Tensor  # [pieces]
    edges: Tensor  # [lists + 1] where each list's pieces start


@triton.jit
def _from_half_octaves(steps: tl.tensor) -> tl.tensor:
    """About the middle of the magnitudes whose square has this exponent byte."""
    return (((steps + 127) << 22) + (1 << 21)).to(tl.float32, bitcast=True)


@triton.jit
def _weights(candidates: tl.tuple, line: tl.tensor, c: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The names, bytes and weights of the candidates `c` of a list."""
    table, names, candidate_gain, list_gain, width = candidates
    byte = tl.load(table + line.to(tl.int64) * width + c, c < width, 0).to(tl.int32)
    name = tl.load(names + c, c < width, -1)
    gain = tl.where(name >= 0, tl.load(candidate_gain + c, c < width, 0.0), 0.0) * tl.load(list_gain + line)
    norm = _from_half_octaves(byte)
    return name, byte, tl.where((byte == CERTAIN) & (gain > 0), 1e15, tl.minimum(norm * gain, 1e15))


@kernel()
def _survey(
    table: tl.tensor,
    names: tl.tensor,
    candidate_gain: tl.tensor,
    list_gain: tl.tensor,
    width: tl.tensor,
    histograms: tl.tensor,
) -> None:
    """Count the weights by half octave, for all lists in the first histogram and then for each."""
    c = tl.program_id(1) * _SEGMENT + tl.arange(0, _SEGMENT)
    _, _, weight = _weights((table, names, candidate_gain, list_gain, width), tl.program_id(0), c)
    counts = tl.histogram(tl.maximum((weight.to(tl.int32, bitcast=True) >> 22) - 127, 0), _BINS)
    bins = tl.arange(0, _BINS)
    used = (counts > 0) & (bins > 0)
    tl.atomic_add(histograms + bins, counts, used, sem="relaxed")
    tl.atomic_add(histograms + (tl.program_id(0) + 1) * _BINS + bins, counts, used, sem="relaxed")


@triton.jit
def _highest_cut(histograms: tl.tensor, variance: tl.tensor, fewest: tl.tensor) -> tl.tensor:
    bins = tl.arange(0, _BINS)
    weight = tl.minimum(_from_half_octaves(bins), 1e15)
    # The variance is the greatest, over the bins, of `cut * sum(a) - sum(a * a)` up to that bin.
    mass = tl.load(histograms + bins).to(tl.float32) * weight
    cut = tl.min((variance + tl.cumsum(mass * weight)) / tl.maximum(tl.cumsum(mass), 1e-30))
    # A list's expected length is the least, over the bins, of the count above plus `sum(a) / cut`.
    counts = tl.load(histograms + (tl.program_id(0) + 1) * _BINS + bins).to(tl.float32)
    missing = fewest - (tl.sum(counts) - tl.cumsum(counts))
    return tl.minimum(cut, tl.min(tl.where(missing > 0, tl.cumsum(counts * weight) / missing, 1e15)))


@kernel("threshold_from")
def _choose(
    table: tl.tensor,
    names: tl.tensor,
    candidate_gain: tl.tensor,
    list_gain: tl.tensor,
    width: tl.tensor,
    cuts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    words: tl.tensor,
    variances: tl.tensor,
    histograms: tl.tensor,
    energy: tl.tensor,
    share: tl.tensor,
    fewest: tl.tensor,
    seed: tl.tensor,
    threshold_from: tl.tensor,
) -> None:
    """Set a bit for each chosen candidate."""
    line, segment = tl.program_id(0), tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    word, bit = tl.arange(0, _WORDS), tl.arange(0, 32)[None, :]
    c = tl.program_id(1) * _SEGMENT + word[:, None] * 32 + bit
    name, byte, weight = _weights((table, names, candidate_gain, list_gain, width), line, c)
    if threshold_from >= 0:
        chosen = (byte << 23).to(tl.float32, bitcast=True) >= tl.load(list_gain + line)
        cut, chosen = 0.0, chosen & (c >= threshold_from) & (name >= 0)
    else:
        cut = _highest_cut(histograms, tl.load(energy) * share, fewest)
        chosen = weight > cut * uniform(tl.load(seed), line, c)
    count = tl.sum(chosen.to(tl.int32))
    tl.store(words + segment * _WORDS + word, tl.sum(chosen.to(tl.int32) << bit, 1))
    tl.store(cuts + line, cut)
    tl.store(counts + segment, count)
    tl.atomic_add(lengths + line, count, sem="relaxed")
    tl.store(variances + segment, tl.sum(weight * tl.maximum(cut - weight, 0.0)))


@kernel("boosted", "capacity", "first_line")
def _write(
    table: tl.tensor,
    names: tl.tensor,
    candidate_gain: tl.tensor,
    list_gain: tl.tensor,
    width: tl.tensor,
    cuts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    words: tl.tensor,
    rows: tl.tensor,
    boosts: tl.tensor,
    list_of_piece: tl.tensor,
    edges: tl.tensor,
    boosted: tl.tensor,
    capacity: tl.tensor,
    first_line: tl.tensor,
) -> None:
    """Turn the bits into lists. Few are set, so the work follows the bits rather than the candidates."""
    line, segment, k = first_line + tl.program_id(0), tl.program_id(1), tl.arange(0, _STRIDE)
    counts += line * tl.num_programs(1)
    pieces, earlier = tl.zeros_like(k), tl.zeros_like(k)
    for start in range(first_line, line, _STRIDE):
        pieces += tl.cdiv(tl.load(lengths + start + k, start + k < line, 0), ROWS)
    for start in range(0, segment, _STRIDE):
        earlier += tl.load(counts + start + k, start + k < segment, 0)
    first, room = tl.sum(pieces * ROWS + earlier), capacity * ROWS

    word = tl.arange(0, _WORDS)
    bits = tl.load(words + (line * tl.num_programs(1) + segment) * _WORDS + word)
    ones = tl.sum((bits[:, None] >> tl.arange(0, 32)[None, :]) & 1, 1)
    slot = first + tl.cumsum(ones) - ones
    for turn in range(tl.max(ones)):
        lowest = bits & -bits
        bit = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127
        tl.store(rows + slot + turn, segment * _SEGMENT + word * 32 + bit, (bits != 0) & (slot + turn < room))
        bits ^= lowest
    tl.debug_barrier()
    last = tl.minimum(first + tl.load(counts + segment), room)
    for start in range(first, last, _STRIDE):
        inside = start + k < last
        c = tl.load(rows + start + k, inside, 0)
        name, _, weight = _weights((table, names, candidate_gain, list_gain, width), line, c)
        tl.store(rows + start + k, name, inside)
        tl.store(boosts + start + k, tl.maximum(tl.load(cuts + line) / weight, 1.0), inside & (boosted != 0))

    if segment == 0:
        first_piece, length = tl.sum(pieces), tl.load(lengths + line)
        last_piece = first_piece + tl.cdiv(length, ROWS)
        tl.store(edges + line, first_piece)
        tl.store(edges + line + 1, last_piece, tl.program_id(0) + 1 == tl.num_programs(0))
        last_piece = tl.minimum(last_piece, capacity)
        filler = first_piece * ROWS + length + tl.arange(0, ROWS)
        tl.store(rows + filler, -1, filler < last_piece * ROWS)
        for start in range(first_piece, last_piece, _STRIDE):
            tl.store(list_of_piece + start + k, line, start + k < last_piece)


@kernel("count")
def _clear(tallies: tl.tensor, count: tl.tensor) -> None:
    i = tl.program_id(0) * _SEGMENT + tl.arange(0, _SEGMENT)
    tl.store(tallies + i, 0, i < count)


def _zeros(like: Tensor, count: int) -> Tensor:
    zeros = like.new_empty(count)
    _clear[(ceil_div(count, _SEGMENT.value),)](zeros, count)
    return zeros


def choose(candidates: Candidates, rule: Budget | Threshold) -> Chosen:
    table, names, gain, _ = candidates
    lists, width = table.shape
    grid = (lists, ceil_div(width, _SEGMENT.value))
    counts, words = names.new_empty(grid), names.new_empty(*grid, _WORDS.value)
    chosen = Chosen(gain.new_empty(lists), _zeros(names, lists), counts, words, gain.new_empty(grid))
    # One build serves both rules, so each passes stand-ins for the other's arguments.
    if isinstance(rule, Budget):
        histograms = _zeros(names, (lists + 1) * _BINS.value)
        _survey[grid](*candidates, width, histograms, num_warps=8)
        choice = (histograms, *rule, -1)
    else:
        choice = (names, gain, 0.0, 0.0, names, *rule)
    _choose[grid](*candidates, width, *chosen, *choice, num_warps=8)
    return chosen


def write(candidates: Candidates, chosen: Chosen, pieces: int, lines: range, boosted: bool = True) -> Lists:
    """These lists from piece 0 on, cut short if they take more than `pieces`."""
    (lists, segments), slots, empty = chosen.counts.shape, pieces * ROWS.value, chosen.lengths.new_empty
    out = Lists(empty(slots), chosen.cuts.new_empty(slots if boosted else 1), empty(pieces), empty(lists + 1))
    _write[len(lines), segments](
        *candidates, candidates.table.shape[1], *chosen[:4], *out, int(boosted), pieces, lines.start
    )
    return out
