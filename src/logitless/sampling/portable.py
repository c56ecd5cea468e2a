"""Draws in PyTorch, for any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.head import Head
from logitless.sampling.gumbel import gumbel, tile_peaks
from logitless.sampling.options import COLDEST, TILE, Options, Sampled

_ELEMENTS = 2**22  # logits worked on at a time
_WIDENED = 2**19  # weights cast to float32 at a time, which then stay in the cache


def logits(head: Head, hidden: Tensor) -> Tensor:
    """Float32 logits that were never rounded to 16 bits."""
    with torch.autocast(hidden.device.type, enabled=False):
        if hidden.is_cuda or hidden.dtype == torch.float32:
            return head.logits(hidden)
        width = max(1, _WIDENED // head.dim)
        parts = (head.entries(slice(start, start + width)) for start in range(0, head.vocab, width))
        return torch.cat(
            [part._replace(weight=part.weight.float()).logits(hidden.float()) for part in parts], 1
        )


def draw(logits: Tensor, options: Options, stats: bool) -> Sampled:
    rows, vocab = logits.shape
    height = max(1, _ELEMENTS // vocab)
    columns = (x.split(height) for x in (logits, *options.by_row(rows, logits.device)))
    parts = [_draw(part, Options(*own), options, stats) for part, *own in zip(*columns, strict=True)]
    return Sampled._make(None if field[0] is None else torch.cat(field) for field in zip(*parts, strict=True))


def _draw(logits: Tensor, own: Options, asked: Options, stats: bool) -> Sampled:
    logits = logits.float().nan_to_num(torch.inf, torch.inf, -torch.inf)
    top, argmax = logits.max(1)
    ok = top.isfinite() & (own.temperature >= 0) & own.temperature.isfinite() & (own.top_k >= 0)
    ok &= (own.top_p >= 0) & (own.top_p <= 1) & (own.min_p >= 0) & (own.min_p <= 1)
    greedy = asked.is_number("temperature", 0)
    if greedy and not stats:
        return Sampled(argmax.clone(), ok, argmax)

    coldness = 1 / own.temperature.where(own.temperature > 0, 1).clamp(min=COLDEST)
    scaled = ((logits - top[:, None]) * coldness[:, None]).masked_fill_(~ok[:, None], 0)
    drawn = argmax if greedy else _winner(_filtered(logits, scaled, own, asked), own)
    tokens = drawn.where(ok & (own.temperature > 0), argmax)
    if not stats:
        return Sampled(tokens, ok, argmax)
    masses = scaled.exp()
    # The largest mass stays out of the sum, so that a tiny entropy is not rounded away.
    rest = masses.scatter(1, argmax[:, None], 0).sum(1)
    lse = rest.log1p().where(ok, torch.nan)
    entropy = lse - (masses * scaled.clamp(min=-200)).sum(1) / (1 + rest)
    return Sampled(tokens, ok, argmax, scaled.gather(1, tokens[:, None])[:, 0] - lse, entropy)


def _filtered(logits: Tensor, scaled: Tensor, own: Options, asked: Options) -> Tensor:
    """`scaled`, with -inf for what the filters remove."""
    if not asked.is_number("min_p", 0):
        result = scaled.masked_fill(scaled < own.min_p.log()[:, None], -torch.inf)
    else:
        result = scaled
    if asked.is_number("top_k", 0) and asked.is_number("top_p", 1):
        return result
    vocab = logits.shape[1]
    top_k = own.top_k.where(own.top_k > 0, vocab)[:, None]
    width = vocab if isinstance(asked.top_k, Tensor) else min(asked.top_k or vocab, vocab)
    if logits.is_cpu:  # where reading a value costs no sync
        width = _width(scaled, own)
    ordered, ids = logits.topk(width)
    masses = scaled.gather(1, ids).exp().masked_fill_(torch.arange(width, device=ids.device) >= top_k, 0)
    total = masses.sum(1, keepdim=True).where(top_k < vocab, scaled.exp().sum(1, keepdim=True))
    count = (masses.cumsum(1) < own.top_p[:, None] * total).sum(1, keepdim=True) + 1
    count = count.where(own.top_p[:, None] < 1, vocab).minimum(top_k).clamp(max=vocab)
    last = ordered.gather(1, count.clamp(max=width) - 1)
    above, tied = logits > last, logits == last
    kept = above | (tied & (tied.cumsum(1) <= count - above.sum(1, keepdim=True))) | (count == vocab)
    return result.masked_fill(~kept, -torch.inf)


def _width(scaled: Tensor, own: Options) -> int:
    """How many of its largest logits any row's filters need."""
    vocab = scaled.shape[1]
    counted = (own.top_k > 0) & (own.top_k < vocab)
    needed = own.top_k.where(counted, 1)
    if (nucleus := ~counted & (own.top_p < 1)).any():
        # Entries this faint cannot add up to what top-p removes.
        faint = (1 - own.top_p[:, None]) * scaled.exp().sum(1, keepdim=True) / (2 * vocab)
        needed = (scaled >= faint.log()).sum(1).where(nucleus, needed)
    return int(needed.max().clamp(min=1)) if len(needed) else 1


def _winner(scaled: Tensor, own: Options) -> Tensor:
    rows, vocab = scaled.shape
    if not scaled.is_cpu or rows == 0:
        return (scaled + gumbel(own.seed, own.step, torch.arange(vocab, device=scaled.device))).argmax(1)
    # Noise is made only for entries that could beat a score that is known.
    tiled = F.pad(scaled, (0, -vocab % TILE), value=-torch.inf).view(rows, -1, TILE)
    peaks, lucky = tile_peaks(own.seed, own.step, tiled.shape[1])
    best = scaled.argmax(1, keepdim=True)
    known = (tiled.flatten(1).gather(1, lucky) + peaks).amax(1, keepdim=True)
    known = known.maximum(gumbel(own.seed, own.step, best)) - 1e-3
    row, entry = (tiled >= (known - peaks)[..., None]).flatten(1).nonzero(as_tuple=True)
    scores = torch.full_like(scaled, -torch.inf)
    scores[row, entry] = scaled[row, entry] + gumbel(own.seed[row], own.step[row], entry[:, None])[:, 0]
    return scores.argmax(1)
