"""Draws in Triton: one pass over the logits for each tile's maximum, then one program a row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.replay import replayed
from logitless.kernels.softmax import NOTHING, entropy_share, part_entropy
from logitless.kernels.tiles import ceil_div, power_of_two, tiles_for
from logitless.sampling.gumbel_kernels import TILE, noise_bound
from logitless.sampling.options import ARGMAX, SOME_MASSES, STATS, Options, Sampled, crowded
from logitless.sampling.search import (
    LAST,
    MASS_UNIT,
    ahead_of,
    kth_cut,
    list_tiles,
    mass_of,
    race,
    reached_by,
)
from logitless.sampling.settings import coldness_of, filters_of, is_valid, keys_of, settle

EVERYTHING = tl.constexpr(float("inf"))
_PART = tl.constexpr(32)  # tiles that one program surveys
_REACH = tl.constexpr(3.5)  # a few dozen tiles promise within this of the most
_GRAINS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}


class Proof(NamedTuple):
    """For logits that are exact only where they reach their tile's floor, and upper bounds elsewhere."""

    floors: Tensor  # [rows, tiles]
    undecided: Tensor  # becomes 1 if a row's token is not proven
    wanted: Tensor  # the search runs unless this is 0


@triton.jit
def nan_first(logits: tl.tensor) -> tl.tensor:
    """A GPU's maximum would pass over NaN."""
    return tl.where(logits == logits, logits, EVERYTHING)


@triton.jit
def _skewed_tops(
    logits: tl.tensor, start: tl.tensor, vocab: tl.tensor, tile: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    """The tiles' maxima for a row at any `start`, from wide loads of the aligned runs that they overlap."""
    skew, lane, extra = (start % RUN).to(tl.int32), tl.arange(0, TILE)[None, :], tl.arange(0, RUN)[None, :]
    first, left = logits + start // RUN * RUN + tile[:, None] * TILE, vocab + skew - tile[:, None] * TILE
    readable = (left + RUN - 1) // RUN * RUN
    body = tl.load(first + lane, lane < readable).to(tl.float32)
    tail = tl.load(first + TILE + extra, extra + TILE < readable).to(tl.float32)
    body = tl.where((lane >= skew) & (lane < left), nan_first(body), NOTHING)
    tail = tl.where((extra < skew) & (extra + TILE < left), nan_first(tail), NOTHING)
    return tl.maximum(tl.max(body, 1), tl.max(tail, 1))


@kernel("tiles")
def _survey(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    tiles: tl.tensor,
    settings: tl.tensor,
    tops: tl.tensor,
    parts: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    count = tl.cdiv(tiles, _PART)
    row, tile = (
        (tl.program_id(0) // count).to(tl.int64),
        tl.program_id(0) % count * _PART + tl.arange(0, _PART),
    )
    ids = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    if RUN == 1:
        x = tl.load(logits + row * stride + ids, ids < vocab, NOTHING).to(tl.float32)
        tile_tops = tl.max(nan_first(x), 1)
    else:
        tile_tops = _skewed_tops(logits, row * stride, vocab, tile, RUN)
    tl.store(tops + row * tiles + tile, tile_tops, tile < tiles)
    if parts is not None:
        top = tl.max(tile_tops)
        scaled = tl.reshape(x - tl.where(top == NOTHING, 0.0, top), (1, _PART * TILE))
        scaled *= coldness_of(settings, row)
        masses, own = tl.exp(scaled), parts + tl.program_id(0).to(tl.int64) * 3 + tl.arange(0, 1)
        total = tl.sum(masses, 1)
        tl.store(own, top)
        tl.store(own + 1, tl.log(total))
        tl.store(own + 2, part_entropy(scaled, masses, tl.zeros((1,), tl.float32), total))


@triton.jit
def joined(
    tops: tl.tensor, log_masses: tl.tensor, entropies: tl.tensor, top: tl.tensor, coldness: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The log of the mass, relative to `top`, and the entropy of parts along the last axis.

    A part's mass is relative to its own top. Tops are subtracted before scaling, so any coldness works.
    """
    part_lse = (tops - top) * coldness + log_masses
    lse = tl.log(tl.sum(tl.exp(part_lse), -1))
    return lse, tl.sum(entropy_share(part_lse, entropies, lse), -1)


@kernel("tiles")
def _finish(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    tiles: tl.tensor,
    settings: tl.tensor,
    tops: tl.tensor,
    parts: tl.tensor,
    listed: tl.tensor,
    floors: tl.tensor,
    undecided: tl.tensor,
    wanted: tl.tensor,
    tokens: tl.tensor,
    oks: tl.tensor,
    argmaxes: tl.tensor,
    log_probs: tl.tensor,
    entropies: tl.tensor,
    TILES: tl.constexpr,
    SWEEP: tl.constexpr,
    GRAIN: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Without `settings`, every row is greedy. The search reads `SWEEP` tiles at a time."""
    row = tl.program_id(0).to(tl.int64)
    if floors is not None:
        floors += row * tiles
        if tl.load(wanted) == 0:
            return
    logits, tops = logits + row * stride, tops + row * tiles
    tile = tl.arange(0, TILES)
    tile_tops = tl.load(tops + tile, tile < tiles, NOTHING)
    if settings is not None:
        coldness, valid = coldness_of(settings, row), is_valid(settings, row)
        k, top_p, depth = filters_of(settings, row)
        first_key, second_key = keys_of(settings, row)
    top = tl.max(tile_tops)
    ids = tl.min(tl.where(tile_tops == top, tile, LAST)) * TILE + tl.arange(0, TILE)
    best_tile = nan_first(tl.load(logits + ids, ids < vocab, NOTHING).to(tl.float32))
    argmax = tl.min(tl.where(best_tile == top, ids, vocab - 1))
    ok = tl.abs(top) < EVERYTHING

    lse, entropy = tl.cast(0.0, tl.float32), 0.0
    if parts is not None:
        part_count = tl.cdiv(tiles, _PART)
        part = tl.arange(0, TILES // _PART)
        own, live = parts + (row * part_count + part) * 3, part < part_count
        lse, entropy = joined(
            tl.load(own, live, NOTHING),
            tl.load(own + 1, live, 0.0),
            tl.load(own + 2, live, 0.0),
            top,
            coldness,
        )

    token, value, proven = argmax, top, row >= 0
    if settings is not None:
        ok, listed = ok & valid, listed + row * tiles
        if ok & (k != 1):
            cut, tied, mass = tl.cast(NOTHING, tl.float32), k < 0, tl.exp(lse) * MASS_UNIT
            if k > 0:
                cut = reached_by(tile_tops, top, k, GRAIN)
                count = list_tiles(listed, (tile_tops >= cut) & (tile < tiles))
                cut = kth_cut(logits, vocab, listed, count, cut, top, k, SWEEP, GRAIN)
                reaching, their_mass = ahead_of(logits, vocab, listed, count, cut, LAST, top, coldness, SWEEP)
                tied = reaching > k
                mass = (their_mass - tl.maximum(reaching - k, 0) * mass_of(cut, top, coldness)).to(tl.float32)
                if floors is not None:
                    floor = tl.load(floors)
                    if cut < floor:
                        proven = ahead_of(logits, vocab, listed, count, floor, LAST, top, 1.0, SWEEP)[0] >= k
            budget = tl.where(top_p < 1, top_p * mass, EVERYTHING)

            # A winner that the filters refuse rules out all that rank after it, and the race is run again.
            place, racing = tl.cast(LAST, tl.int32), ok
            scaled, reach = (tile_tops - top) * coldness, tl.where((k > 0) & (k <= SWEEP), EVERYTHING, _REACH)
            promise = tl.where(
                scaled >= depth, scaled + noise_bound(first_key, second_key, tile, PTX), NOTHING
            )
            while racing:
                token = race(
                    logits,
                    vocab,
                    listed,
                    tl.where(tile_tops >= cut, promise, NOTHING),
                    reach,
                    top,
                    coldness,
                    depth,
                    first_key,
                    second_key,
                    cut,
                    place,
                    SWEEP // 2,
                    PTX,
                )
                value = tl.load(logits + token).to(tl.float32)
                racing = (token != argmax) & (tied | (top_p < 1))
                if racing:
                    rivals = list_tiles(listed, tile_tops >= value)
                    rank, ahead = ahead_of(logits, vocab, listed, rivals, value, token, top, coldness, SWEEP)
                    racing = ((k > 0) & (rank >= k)) | (ahead.to(tl.float32) >= budget)
                cut, place = value, token

    tl.store(tokens + row, token)
    tl.store(oks + row, ok)
    tl.store(argmaxes + row, argmax)
    if log_probs is not None:
        tl.store(log_probs + row, tl.where(ok, (value - top) * coldness - lse, float("nan")))
        tl.store(entropies + row, tl.where(ok, entropy, float("nan")))
    if floors is not None:
        proven &= (top >= tl.load(floors + argmax // TILE)) & (value >= tl.load(floors + token // TILE))
        tl.store(undecided, 1, ~proven)


def table_size(tiles: int) -> int:
    """One build serves every vocabulary up to 262,144."""
    return max(2048, power_of_two(tiles))


def survey(logits: Tensor, settings: Tensor | None, masses: bool) -> tuple[Tensor, Tensor | None]:
    """Each tile's maximum and, with `masses`, each part's maximum, log-sum-exp and entropy."""
    rows, vocab = logits.shape
    tiles = ceil_div(vocab, TILE.value)
    count = ceil_div(tiles, _PART.value)
    tops = logits.new_empty(rows, tiles, dtype=torch.float32)
    parts = tops.new_empty(rows, count, 3) if masses else None
    # Sums must not depend on where a row starts.
    skewed = not masses and logits.stride(0) % 16 != 0 and logits.data_ptr() % 16 == 0
    _survey[(rows * count,)](
        *(logits, logits.stride(0), vocab, tiles, settings if masses else None, tops, parts),
        RUN=16 // logits.itemsize if skewed else 1,
    )
    return tops, parts


def finish(
    logits: Tensor,
    settings: Tensor | None,
    tops: Tensor,
    parts: Tensor | None,
    out: Sampled,
    proof: Proof | None = None,
) -> Sampled:
    rows, tiles = tops.shape
    listed = None if settings is None else torch.empty_like(tops, dtype=torch.int32)
    warps = 4 if settings is None else 8 if crowded(rows, logits.shape[1]) else 16
    _finish[(rows,)](
        *(logits, logits.stride(0), logits.shape[1], tiles, settings, tops, parts, listed),
        *(proof or (None, None, None)),
        *out,
        TILES=table_size(tiles),
        SWEEP=4 * warps,
        GRAIN=_GRAINS[logits.dtype],
        PTX=tiles_for(logits.device).ptx,
        num_warps=warps,
    )
    return out


@replayed
def draw(options: Options, logits: Tensor, needs: int) -> Sampled:
    """Each row of `logits` is contiguous."""
    settings = None if needs == ARGMAX else settle(options, len(logits), logits.shape[1], logits.device)
    tops, parts = survey(logits, settings, needs >= SOME_MASSES)
    return finish(logits, settings, tops, parts, Sampled.unwritten(logits, needs == STATS))
