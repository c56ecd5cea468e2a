"""What every token computes before the screen, and the reference that the screen takes from it."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.product import ROWS
from logitless.kernels.tiles import round_up
from logitless.loss.job import Job
from logitless.loss.screened import probe
from logitless.loss.screened.probe import Probe
from logitless.loss.token_kernels import LSE, STAT_COLUMNS, TOP_LOGIT

STRATA = tl.constexpr(8)
# Below this share of the best hot one's probability, an entry is no rival at any noise the audit allows.
_RIVAL_SHARE = 0.04


class FirstPass(NamedTuple):
    """A sample of the tail, then the hot entries."""

    positions: Tensor
    edges: Tensor  # of that one list
    stands_for: Tensor  # how many entries one of each sampled piece's does


@lru_cache(maxsize=16)
def first_pass(vocab: int, device: torch.device) -> FirstPass:
    """The sample thins out geometrically, as the probability does."""
    hot, entries = probe.hot_entries(vocab), round_up(vocab, probe.ENTRY_PADDING)
    count, piece = STRATA.value * ROWS.value, ROWS.value
    edges = [hot * (entries / hot) ** (i / count) for i in range(count + 1)]
    # Counting three quarters keeps the reference below the truth for nearly every token.
    stands_for = [0.75 * (edges[i + piece] - edges[i]) / piece for i in range(0, count, piece)]
    return FirstPass(
        torch.tensor([*map(int, edges[:-1]), *range(hot)], device=device),
        torch.tensor([0, (count + hot) // piece], dtype=torch.int32, device=device),
        torch.tensor(stands_for, dtype=torch.float32, device=device),
    )


@kernel("row_stride")
def _reference(
    tokens: tl.tensor,
    hot_stats: tl.tensor,
    partial_lse: tl.tensor,
    row_stride: tl.tensor,
    stands_for: tl.tensor,
    faint: tl.tensor,
    rival_share: tl.tensor,
    references: tl.tensor,
    bars: tl.tensor,
) -> None:
    slot, strata = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, STRATA)
    token = tl.load(tokens + slot)
    t = tl.maximum(token, 0).to(tl.int64)
    hot_lse = tl.load(hot_stats + t * STAT_COLUMNS + LSE)
    sampled = tl.exp(tl.load(partial_lse + t[:, None] * row_stride + strata[None, :]) - hot_lse[:, None])
    # One likely entry in the sample must not stand for hundreds.
    tail = tl.sum(tl.minimum(sampled, 2.0**-8) * tl.load(stands_for + strata)[None, :], 1)
    reference = tl.where(token >= 0, hot_lse + tl.log(1 + tail), float("inf"))
    tl.store(references + slot, reference)
    if rival_share > 0:
        best = tl.exp(tl.load(hot_stats + t * STAT_COLUMNS + TOP_LOGIT) - reference)
        faint = tl.minimum(faint, tl.min(tl.where(token >= 0, best, 1.0)) * rival_share)
    # As a power of two, a bar decides the same for a squared norm and for its exponent byte.
    bar = tl.maximum(faint * faint, 1e-30).to(tl.int32, bitcast=True) >> 23 << 23
    tl.store(bars + tl.program_id(0), bar.to(tl.float32, bitcast=True))


def reference(
    job: Job,
    found: Probe,
    tiles: int,
    hot_stats: Tensor,
    partial_lse: Tensor,
    stands_for: Tensor,
    faint: float,
) -> tuple[Tensor, Tensor]:
    """Each token's log-sum-exp, estimated from below, and each tile's bar.

    A reference far too low would inflate its tile's norms. An entry whose squared norm reaches the bar is
    computed exactly: any above `faint`, and any that might be a token's argmax.
    """
    references, bars = hot_stats.new_empty(tiles * ROWS.value), hot_stats.new_empty(tiles)
    _reference[(tiles,)](
        *(found.tokens, hot_stats, partial_lse, partial_lse.stride(0), stands_for),
        *(faint, _RIVAL_SHARE * job.asked.argmax, references, bars),
    )
    return references, bars
