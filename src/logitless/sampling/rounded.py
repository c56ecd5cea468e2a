"""Draws from a 16-bit head on a CPU, whose own product is much quicker than widening the head.

That product rounds each float32 sum once, so it bounds the logits as a packed copy does on a GPU. What could
be among the top k is rescored, and so is a winner from further down, until the draw has used only exact ones.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.head import Head
from logitless.sampling import portable
from logitless.sampling.options import SEARCH, TILE, Options, Sampled
from logitless.sampling.penalties import Penalties

_MOST_FLOAT16_ROWS = 4  # most CPUs multiply more rows faster in float32
_USUAL_WINNERS = 32
_TRIES = 4


def serves(hidden: Tensor, needs: int) -> bool:
    rows, dtype = hidden.shape[0], hidden.dtype
    quick = dtype is torch.bfloat16 or (dtype is torch.float16 and rows <= _MOST_FLOAT16_ROWS)
    return quick and hidden.is_cpu and rows > 0 and needs <= SEARCH


def draw(head: Head, hidden: Tensor, penalties: Penalties, options: Options) -> Sampled:
    def run(span: slice, own: Options) -> Sampled:
        rows, own_penalties = hidden[span], penalties.of_rows(span)
        return _screened(head, rows, own_penalties, own) or portable.draw(
            own_penalties.apply(portable.logits(head, rows)), own, False
        )

    with torch.autocast("cpu", enabled=False):
        return portable.in_spans(hidden, head.vocab, options, run)


def _screened(head: Head, hidden: Tensor, penalties: Penalties, options: Options) -> Sampled | None:
    """None where the bound is of no use."""
    tiles = portable.tiled(F.linear(hidden, head.weight))
    logits, limits = tiles.flatten(1)[:, : head.vocab], torch.finfo(hidden.dtype)
    low, high = map(float, (logits.amin(), logits.amax()))
    stretch = abs(head.scale) * max(penalties.factor, 1 / penalties.factor)
    radius = (max(high, -low) + limits.tiny) * limits.eps * 0.51 * stretch
    top_k = int(options.top_k.max() if isinstance(options.top_k, Tensor) else options.top_k)
    top_k = 1 if options.is_number("temperature", 0) else top_k or _USUAL_WINNERS
    if not radius < math.inf or not 0 < top_k <= tiles.shape[1]:
        return None
    logits.copy_(penalties.apply(head.from_products(logits)))
    tops = tiles.amax(2)
    floors = (tops.topk(top_k).values[:, -1:] - 2 * radius).clamp_(min=-3e38)
    row, tile = (tops >= floors).nonzero(as_tuple=True)
    opened, lane = (tiles[row, tile] >= floors[row]).nonzero(as_tuple=True)
    row, ids = row[opened], lane.add(tile[opened], alpha=TILE)
    if len(ids) > head.vocab // 4:
        return None
    if not options.is_number("temperature", 0):
        tiles += radius
    exact = torch.zeros_like(logits, dtype=torch.bool)
    for _ in range(_TRIES):
        logits[row, ids], exact[row, ids] = _exact(head, hidden, penalties, row, ids), True
        drawn = portable.draw_tiled(tiles, options, False)
        row, ids = torch.arange(len(hidden), device="cpu"), drawn.tokens
        if exact[row, ids].all():
            return drawn
    return None


def _exact(head: Head, hidden: Tensor, penalties: Penalties, row: Tensor, ids: Tensor) -> Tensor:
    size, wide = max(1, portable.WIDENED // head.dim), hidden.float()
    parts = zip(row.split(size), ids.split(size), strict=True)
    products = torch.cat([wide[rows].mul_(head.weight[own]).sum(1) for rows, own in parts])
    suppress, seen = (x if x is None else x.expand(len(hidden), -1)[row, ids] for x in penalties[:2])
    own_head = head if head.bias is None else head._replace(bias=head.bias[ids])
    return Penalties(suppress, seen, penalties.factor).apply(own_head.from_products(products))
