"""Draws in PyTorch, for any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.hashing import stream_keys
from logitless.kernels.tiles import ceil_div
from logitless.sampling.gumbel import keyed_gumbel, tile_peaks
from logitless.sampling.options import COLDEST, TILE, Options, Sampled, row_seeds

_ELEMENTS = 2**22  # logits worked on at a time
WIDENED = 2**19  # weights cast to float32 at a time, which then stay in the cache
_LEAST_NOISE = -3.0


def logits(head: Head, hidden: Tensor) -> Tensor:
    """Float32 logits that were never rounded to 16 bits."""
    with torch.autocast(hidden.device.type, enabled=False):
        if hidden.is_cuda or hidden.dtype == torch.float32:
            return head.logits(hidden)
        width, wide = max(1, WIDENED // head.dim), hidden.float()
        room, out = wide.new_empty(width, head.dim), wide.new_empty(len(hidden), head.vocab)
        for start in range(0, head.vocab, width):
            part = head.entries(slice(start, start + width))
            widened = part._replace(weight=room[: part.vocab].copy_(part.weight))
            out[:, start : start + width] = widened.logits(wide)
        return out


def draw(logits: Tensor, options: Options, stats: bool) -> Sampled:
    return in_spans(
        logits, logits.shape[1], options, lambda span, own: draw_tiled(tiled(logits[span]), own, stats)
    )


def in_spans(rows: Tensor, vocab: int, options: Options, run: Callable[[slice, Options], Sampled]) -> Sampled:
    """Draw for as many of the rows at a time as bounds the memory."""
    count, height = rows.shape[0], max(1, _ELEMENTS // vocab)
    if count <= height:
        return run(slice(None), options)
    options = options._replace(seed=row_seeds(options.seed, count, rows.device))
    spans = (slice(start, start + height) for start in range(0, count, height))
    parts = [run(span, options.of_rows(span)) for span in spans]
    return Sampled._make(None if field[0] is None else torch.cat(field) for field in zip(*parts, strict=True))


def tiled(logits: Tensor) -> Tensor:
    """Float32 `[rows, tiles, TILE]`. The tiles' maxima are far quicker to take than an argmax or a top-k."""
    rows, vocab = logits.shape
    tiles = logits.new_empty(rows, ceil_div(vocab, TILE) * TILE, dtype=torch.float32)
    tiles[:, :vocab], tiles[:, vocab:] = logits, -torch.inf
    return tiles.unflatten(1, (-1, TILE))


def leaders(tiles: Tensor, tops: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` largest logits, by falling value and then rising id, and those ids."""
    chosen = _ranked(tops, min(count, tops.shape[1])).sort().values
    logits = tiles.gather(1, chosen[..., None].expand(-1, -1, TILE)).flatten(1)
    places = _ranked(logits, count)
    return logits.gather(1, places), chosen.gather(1, places // TILE) * TILE + places % TILE


def _ranked(values: Tensor, count: int) -> Tensor:
    """`topk`'s indices, with ties going to the lowest."""
    bits = (values + 0.0).view(torch.int32)  # the sum leaves one kind of zero
    ordinals = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()
    return ((ordinals << 32) - torch.arange(values.shape[1], device=values.device)).topk(count).indices


def draw_tiled(tiles: Tensor, options: Options, stats: bool) -> Sampled:
    rows, tops = tiles.shape[0], tiles.amax(2)
    top, tile = tops.max(1, keepdim=True)
    lane = tiles.gather(1, tile[..., None].expand(-1, -1, TILE))[:, 0].max(1).indices
    argmax, ok = lane.add(tile[:, 0], alpha=TILE), top[:, 0].abs() < torch.inf
    for value, most in zip(options[:4], (3e38, torch.inf, 1, 1), strict=True):
        if isinstance(value, Tensor):
            ok &= (value >= 0) & (value <= most)
    greedy = options.is_number("temperature", 0)
    if greedy and not stats:
        return Sampled(argmax.clone(), ok, argmax)

    temperature = options.temperature
    if not isinstance(temperature, Tensor):
        temperature = top.new_full((), temperature)
    coldness = (1 / temperature.where(temperature > 0, 1).clamp(min=COLDEST)).expand(rows)[:, None]
    if not (top.is_cpu and ok.all()):
        first = torch.arange(tiles.shape[1] * TILE, device=top.device).view(-1, TILE) == 0
        tiles = tiles.where(ok[:, None, None], first.float().log())
        tops, top = tiles.amax(2), top.where(ok[:, None], 0)
    if greedy or rows == 0:
        tokens = argmax.clone()
    else:
        few = not isinstance(options.top_k, Tensor) and 0 < options.top_k < tops.shape[1] * TILE // 16
        drawn = (_among_leaders if few else _among_all)(tiles, tops, top, coldness, options)
        tokens = drawn.where(ok & (temperature > 0), argmax)
    if not stats:
        return Sampled(tokens, ok, argmax)
    scaled = (tiles.flatten(1) - top).mul_(coldness)
    own = scaled.gather(1, tokens[:, None])[:, 0]
    # The largest mass stays out of the sum, so that a tiny entropy is not rounded away.
    masses = scaled.exp().scatter_(1, argmax[:, None], 0)
    rest = masses.sum(1)
    lse = rest.log1p().where(ok, torch.nan)
    return Sampled(
        tokens, ok, argmax, own - lse, lse - masses.mul_(scaled.clamp_(min=-200)).sum(1) / (1 + rest)
    )


def _column(option: Any, like: Tensor) -> Tensor:
    return option.reshape(-1, 1) if isinstance(option, Tensor) else like.new_full((1, 1), option)


def _keys(options: Options, top: Tensor) -> tuple[Any, Any]:
    """As columns, or for a lone row as numbers, which spare forty small operations."""
    seed, step = options.seed, options.step
    if len(top) == 1 and top.is_cpu:
        seed, step = int(seed), int(step)
    else:
        seed = row_seeds(seed, len(top), top.device)[:, None]
        step = step.reshape(-1, 1) if isinstance(step, Tensor) else torch.full_like(seed, step)
    return stream_keys(seed, step)


def _among_leaders(tiles: Tensor, tops: Tensor, top: Tensor, coldness: Tensor, options: Options) -> Tensor:
    logits, ids = leaders(tiles, tops, options.top_k)
    scaled = (logits - top) * coldness
    scores = scaled + keyed_gumbel(*_keys(options, top), ids)
    if not options.is_number("min_p", 0):
        scores.masked_fill_(scaled < _column(options.min_p, top).log(), -torch.inf)
    if not options.is_number("top_p", 1):
        masses, top_p = scaled.exp().cumsum(1), _column(options.top_p, top)
        scores[:, 1:].masked_fill_((masses[:, :-1] >= top_p * masses[:, -1:]) & (top_p < 1), -torch.inf)
    return ids.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def _among_all(tiles: Tensor, tops: Tensor, top: Tensor, coldness: Tensor, options: Options) -> Tensor:
    counted, logits = not options.is_number("top_k", 0), tiles.flatten(1)
    if not counted and options.is_number("top_p", 1):
        return _race(tiles, tops, top, coldness, options)
    scaled = (logits - top).mul_(coldness)
    if counted or not top.is_cpu:
        tiles = tiles.where(_kept(logits, scaled, options).view_as(tiles), -torch.inf)
        return _race(tiles, tiles.amax(2), top, coldness, options)
    # No sort: a winner that top-p refuses rules out all that rank after it, and the race is run again.
    masses, ids, top_p = (
        scaled.exp_(),
        torch.arange(logits.shape[1], device="cpu"),
        _column(options.top_p, top),
    )
    budget = (top_p * masses.sum(1, keepdim=True)).where(top_p < 1, torch.inf).clamp_(min=0.5)
    while True:
        tokens = _race(tiles, tops, top, coldness, options)[:, None]
        own = logits.gather(1, tokens)
        ahead = (logits > own) | ((logits == own) & (ids < tokens))
        refused = (masses * ahead).sum(1, keepdim=True) >= budget
        if not refused.any():
            return tokens[:, 0]
        tiles = logits.where(ahead | (ids == tokens) & ~refused, -torch.inf).view_as(tiles)
        tops = tiles.amax(2)


def _race(tiles: Tensor, tops: Tensor, top: Tensor, coldness: Tensor, options: Options) -> Tensor:
    """The id with the best noisy score, among those that min-p keeps."""
    depth, keys, device = _column(options.min_p, top).log().expand_as(top), _keys(options, top), top.device
    if not top.is_cpu:
        scaled = (tiles.flatten(1) - top) * coldness
        noise = keyed_gumbel(*keys, torch.arange(scaled.shape[1], device=device))
        return (scaled + noise).masked_fill_(scaled < depth, -torch.inf).argmax(1)

    # Noise is made only for entries that could beat a score that is known.
    peaks, lucky = tile_peaks(*keys, tops.shape[1], device)
    scaled = (tiles.gather(2, lucky[..., None])[..., 0] - top) * coldness
    known = (scaled + peaks).masked_fill_(scaled < depth, _LEAST_NOISE).amax(1, keepdim=True)
    needed = (known.clamp(min=_LEAST_NOISE) - 1e-3 - peaks).maximum(depth)
    row, tile = ((tops - top) * coldness >= needed).nonzero(as_tuple=True)
    scaled = (tiles[row, tile] - top[row]) * coldness[row]
    opened, lane = (scaled >= needed[row, tile, None]).nonzero(as_tuple=True)
    row, ids = row[opened], lane.add(tile[opened], alpha=TILE)
    first, second = (key[row, 0] if isinstance(key, Tensor) else key for key in keys)
    scores = scaled[opened, lane] + keyed_gumbel(first, second, ids)[0]
    best = top.new_empty(len(top)).scatter_reduce_(0, row, scores, "amax", include_self=False)
    ids = ids.where(scores == best[row], tiles[0].numel())
    return ids.new_empty(len(top)).scatter_reduce_(0, row, ids, "amin", include_self=False)


def _kept(logits: Tensor, scaled: Tensor, asked: Options) -> Tensor:
    """What top-k and top-p keep."""
    vocab, own = logits.shape[1], asked.by_row(len(logits), logits.device)
    top_k = own.top_k.where(own.top_k > 0, vocab)[:, None]
    width = vocab if isinstance(asked.top_k, Tensor) else min(asked.top_k or vocab, vocab)
    whole = scaled.exp().sum(1, keepdim=True)
    if logits.is_cpu:  # where reading a value costs no sync
        width = _width(scaled, whole, own)
    ordered, ids = logits.topk(width)
    masses = scaled.gather(1, ids).exp().masked_fill_(torch.arange(width, device=ids.device) >= top_k, 0)
    total = masses.sum(1, keepdim=True).where(top_k < vocab, whole)
    count = (masses.cumsum(1) < own.top_p[:, None] * total).sum(1, keepdim=True) + 1
    count = count.where(own.top_p[:, None] < 1, vocab).minimum(top_k).clamp(max=vocab)
    last = ordered.gather(1, count.clamp(max=width) - 1)
    above, tied = logits > last, logits == last
    return (
        above | (tied & (tied.cumsum(1) <= count - (ordered > last).sum(1, keepdim=True))) | (count == vocab)
    )


def _width(scaled: Tensor, whole: Tensor, own: Options) -> int:
    """How many of its largest logits any row's filters need."""
    vocab = scaled.shape[1]
    counted = (own.top_k > 0) & (own.top_k < vocab)
    needed = own.top_k.where(counted, 1)
    if (nucleus := ~counted & (own.top_p < 1)).any():
        # Entries this faint cannot add up to what top-p removes.
        faint = (1 - own.top_p[:, None]) * whole / (2 * vocab)
        needed = (scaled >= faint.log()).sum(1).where(nucleus, needed)
    return int(needed.max().clamp(min=1))
