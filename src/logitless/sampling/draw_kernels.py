"""Draws in Triton: one pass over the logits for each tile's maximum, then one program a row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.softmax import LOWEST, NOTHING, entropy_share, part_entropy
from logitless.kernels.tiles import ceil_div, power_of_two, tiles_for
from logitless.sampling.gumbel_kernels import TILE, noise_bound
from logitless.sampling.options import Options, Sampled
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
_SWEEP = tl.constexpr(64)  # tiles that the search reads at a time


class Proof(NamedTuple):
    """For logits that are exact only where they reach their tile's floor, and upper bounds elsewhere."""

    floors: Tensor  # [rows, tiles]; a row's first becomes +inf once its token is proven
    undecided: Tensor  # becomes 1 if any is not


@triton.jit
def nan_first(logits: tl.tensor) -> tl.tensor:
    """A GPU's maximum would pass over NaN."""
    return tl.where(logits == logits, logits, EVERYTHING)


@kernel("tiles")
def _survey(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    tiles: tl.tensor,
    settings: tl.tensor,
    tops: tl.tensor,
    parts: tl.tensor,
) -> None:
    count = tl.cdiv(tiles, _PART)
    row, tile = (
        (tl.program_id(0) // count).to(tl.int64),
        tl.program_id(0) % count * _PART + tl.arange(0, _PART),
    )
    ids = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    x = tl.load(logits + row * stride + ids, ids < vocab, NOTHING).to(tl.float32)
    tile_tops = tl.max(nan_first(x), 1)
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
def _statistics(
    parts: tl.tensor, count: tl.tensor, top: tl.tensor, coldness: tl.tensor, PARTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The log-sum-exp of the scaled logits, less their top, and their entropy."""
    part = tl.arange(0, PARTS)
    own, live = parts + part * 3, part < count
    part_lse = (tl.load(own, live, NOTHING) - top) * coldness + tl.load(own + 1, live, 0.0)
    lse = tl.log(tl.sum(tl.exp(part_lse)))
    return lse, tl.sum(entropy_share(tl.maximum(part_lse, LOWEST), tl.load(own + 2, live, 0.0), lse))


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
    tokens: tl.tensor,
    oks: tl.tensor,
    argmaxes: tl.tensor,
    log_probs: tl.tensor,
    entropies: tl.tensor,
    TILES: tl.constexpr,
    GRAIN: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if floors is not None:
        floors += row * tiles
        if tl.load(floors) == EVERYTHING:
            return
    logits, tops, listed = logits + row * stride, tops + row * tiles, listed + row * tiles
    tile = tl.arange(0, TILES)
    tile_tops = tl.load(tops + tile, tile < tiles, NOTHING)
    coldness = coldness_of(settings, row)
    k, top_p, depth = filters_of(settings, row)
    first_key, second_key = keys_of(settings, row)
    top = tl.max(tile_tops)
    ids = tl.min(tl.where(tile_tops == top, tile, LAST)) * TILE + tl.arange(0, TILE)
    best_tile = nan_first(tl.load(logits + ids, ids < vocab, NOTHING).to(tl.float32))
    argmax = tl.min(tl.where(best_tile == top, ids, vocab - 1))
    ok = (tl.abs(top) < EVERYTHING) & is_valid(settings, row)

    lse, entropy = tl.cast(0.0, tl.float32), 0.0
    if parts is not None:
        part_count = tl.cdiv(tiles, _PART)
        lse, entropy = _statistics(parts + row * part_count * 3, part_count, top, coldness, TILES // _PART)

    token, value, proven = argmax, top, k >= 0
    if ok & (k != 1):
        cut, tied, mass = tl.cast(NOTHING, tl.float32), k < 0, tl.exp(lse) * MASS_UNIT
        if k > 0:
            cut = reached_by(tile_tops, top, k, GRAIN)
            count = list_tiles(listed, (tile_tops >= cut) & (tile < tiles))
            cut = kth_cut(logits, vocab, listed, count, cut, top, k, _SWEEP, GRAIN)
            reaching, their_mass = ahead_of(logits, vocab, listed, count, cut, LAST, top, coldness, _SWEEP)
            tied = reaching > k
            mass = (their_mass - tl.maximum(reaching - k, 0) * mass_of(cut, top, coldness)).to(tl.float32)
            if floors is not None:
                floor = tl.load(floors)
                if cut < floor:
                    proven = ahead_of(logits, vocab, listed, count, floor, LAST, top, 1.0, _SWEEP)[0] >= k
        budget = tl.where(top_p < 1, top_p * mass, EVERYTHING)

        # A winner that the filters refuse rules out all that rank after it, and the race is run again.
        place, racing = tl.cast(LAST, tl.int32), ok
        scaled, reach = (tile_tops - top) * coldness, tl.where((k > 0) & (k <= _SWEEP), EVERYTHING, _REACH)
        promise = tl.where(scaled >= depth, scaled + noise_bound(first_key, second_key, tile, PTX), NOTHING)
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
                _SWEEP // 2,
                PTX,
            )
            value = tl.load(logits + token).to(tl.float32)
            racing = (token != argmax) & (tied | (top_p < 1))
            if racing:
                rivals = list_tiles(listed, tile_tops >= value)
                rank, ahead = ahead_of(logits, vocab, listed, rivals, value, token, top, coldness, _SWEEP)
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
        tl.debug_barrier()
        tl.store(floors, EVERYTHING, proven)
        tl.store(undecided, 1, ~proven)


def table_size(tiles: int) -> int:
    """One build serves every vocabulary up to 262,144."""
    return max(2048, power_of_two(tiles))


def survey(logits: Tensor, settings: Tensor, masses: bool) -> tuple[Tensor, Tensor | None]:
    """Each tile's maximum and, with `masses`, each part's maximum, log-sum-exp and entropy."""
    rows, vocab = logits.shape
    tiles = ceil_div(vocab, TILE.value)
    count = ceil_div(tiles, _PART.value)
    tops, parts = settings.new_empty(rows, tiles), settings.new_empty(rows, count, 3) if masses else None
    _survey[(rows * count,)](logits, logits.stride(0), vocab, tiles, settings, tops, parts)
    return tops, parts


def finish(
    logits: Tensor,
    settings: Tensor,
    tops: Tensor,
    parts: Tensor | None,
    out: Sampled,
    proof: Proof | None = None,
) -> Sampled:
    rows, tiles = tops.shape
    listed = torch.empty_like(tops, dtype=torch.int32)
    _finish[(rows,)](
        *(logits, logits.stride(0), logits.shape[1], tiles, settings, tops, parts, listed),
        *(proof or (None, None)),
        *out,
        TILES=table_size(tiles),
        GRAIN=_GRAINS[logits.dtype],
        PTX=tiles_for(logits.device).ptx,
        num_warps=16,
    )
    return out


def draw(logits: Tensor, options: Options, stats: bool) -> Sampled:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    settings = settle(options, len(logits), logits.shape[1], logits.device)
    return finish(
        logits,
        settings,
        *survey(logits, settings, stats or options.may_need_all_mass(logits.shape[1])),
        Sampled.unwritten(settings, stats),
    )
