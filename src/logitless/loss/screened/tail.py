"""Per-token steps around the screen: its reference, the sum of its tail, and the audit of the result."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.product import LOG2E, ROWS
from logitless.kernels.quantize import ENERGY, FACTS, SIZE, STEP
from logitless.kernels.softmax import NOTHING, log_sum_exp, softplus
from logitless.kernels.tiles import round_up
from logitless.loss.job import Job
from logitless.loss.screened import probe
from logitless.loss.screened.lists import CERTAIN
from logitless.loss.screened.probe import PROBED, Probe
from logitless.loss.screened.screen import Screened
from logitless.loss.token_kernels import LABEL_LOGIT, LSE, STAT_COLUMNS, TOP_LOGIT, Partials

STRATA = tl.constexpr(8)
# The standard deviation of an int8 logit, for the worst pair, past which a large one could be missed.
_NOISIEST = tl.constexpr(1.0)
# An entry with less than this share of the best hot one's probability is no rival, even at that noise.
_RIVAL_SHARE = 0.04
# Where `extremes` has each row of facts.
_WORST_TOKEN, _WORST_ENTRY, _MEAN_ENTRY = (tl.constexpr(row * FACTS) for row in range(3))


class FirstPass(NamedTuple):
    """What every token computes before the screen: a sample of the tail, then the hot entries."""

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


@triton.jit
def _noise(token_step: tl.tensor, token_energy: tl.tensor, entry: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """An int8 logit's standard deviation: rounding has a variance of a twelfth of the step's square."""
    entry_step = tl.load(entry + STEP)
    variance = token_step * token_step * tl.load(entry + ENERGY) + token_energy * entry_step * entry_step
    return tl.sqrt(variance / 12) * tl.abs(scale)


@kernel()
def _extremes(
    token_facts: tl.tensor,
    tails: tl.tensor,
    tokens: tl.tensor,
    entry_facts: tl.tensor,
    entries: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    fact, k = tl.program_id(0), tl.arange(0, BLOCK)
    worst, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, entries, BLOCK):
        x = tl.load(entry_facts + fact * entries + start + k, start + k < entries, 0.0)
        worst, total = tl.maximum(worst, tl.where(x == x, x, float("inf"))), total + x
    tl.store(out + _WORST_ENTRY + fact, tl.max(worst))
    tl.store(out + _MEAN_ENTRY + fact, tl.sum(total) / entries)
    worst = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, tokens, BLOCK):
        x = tl.load(token_facts + fact * tokens + start + k, start + k < tokens, 0.0)
        sound = (x == x) & (tl.load(tails + start + k, start + k < tokens, 0.0) >= 0)  # NaN after an overflow
        worst = tl.maximum(worst, tl.where(sound, x, float("inf")))
    tl.store(out + _WORST_TOKEN + fact, tl.max(worst))


def extremes_of(seen: Screened) -> Tensor:
    """The greatest of each fact among tokens and among entries, and its mean among entries."""
    out, tokens, entries = seen.tail.new_empty(3, FACTS), seen.token_facts.shape[1], seen.entry_facts.shape[1]
    _extremes[(FACTS,)](
        seen.token_facts, seen.tail, tokens, seen.entry_facts, entries, out, BLOCK=16384, num_warps=32
    )
    return out


@kernel("row_stride")
def _close(
    by_entry: tl.tensor,
    by_token: tl.tensor,
    tails: tl.tensor,
    token_facts: tl.tensor,
    entry_facts: tl.tensor,
    extremes: tl.tensor,
    tokens: tl.tensor,
    labels: tl.tensor,
    positions: tl.tensor,
    hot_stats: tl.tensor,
    references: tl.tensor,
    partial_lse: tl.tensor,
    partial_entropy: tl.tensor,
    partial_top: tl.tensor,
    partial_argmax: tl.tensor,
    row_stride: tl.tensor,
    bars: tl.tensor,
    tail_errors: tl.tensor,
    label_sizes: tl.tensor,
    all_entries: tl.tensor,
    hot: tl.tensor,
    scale: tl.tensor,
) -> None:
    tile, all_tokens = tl.program_id(0), tl.num_programs(0) * ROWS
    slot = tile * ROWS + tl.arange(0, ROWS)
    token = tl.load(tokens + slot)
    t, live = tl.maximum(token, 0).to(tl.int64), token >= 0
    position = tl.load(positions + tl.load(labels + t, live, 0))
    byte, bar = by_entry + tile.to(tl.int64) * all_entries + position, tl.load(bars + tile)
    in_tail = (position >= hot) & ((tl.load(byte).to(tl.int32) << 23).to(tl.float32, bitcast=True) < bar)
    tl.debug_barrier()  # tokens share labels
    tl.store(byte, CERTAIN, live)
    if by_token is not None:
        tl.store(by_token + position // ROWS * all_tokens + slot, CERTAIN, live)
    tl.store(label_sizes + slot, tl.load(entry_facts + all_entries * SIZE + position))

    reference = tl.load(references + slot)
    log_label = tl.maximum(tl.load(hot_stats + t * STAT_COLUMNS + LABEL_LOGIT) - reference, -200.0)
    label_share = tl.where(in_tail, tl.exp(log_label), 0.0)
    tail, facts = tl.maximum(tl.load(tails + slot) - label_share, 0.0), token_facts + slot
    noise = _noise(
        tl.load(facts + all_tokens * STEP),
        tl.load(facts + all_tokens * ENERGY),
        extremes + _MEAN_ENTRY,
        scale,
    )
    # Noise in a logit raises the mean of its exponential, and favours the logits that it raised.
    at, log_tail = (t + 1) * row_stride - 1, tl.log(tail) - noise * noise / 2
    tl.store(partial_lse + at, log_tail + reference, live)
    if partial_entropy is not None:
        mean = (tl.load(tails + all_tokens + slot) / LOG2E - label_share * log_label) / tail
        tl.store(
            partial_entropy + at, log_tail - tl.minimum(tl.maximum(mean, -100.0), 100.0) + noise * noise, live
        )
    if partial_top is not None:
        tl.store(partial_top + at, NOTHING, live)
        tl.store(partial_argmax + at, 0.0, live)
    # Errors are independent between entries below the bar, but for a small share in common.
    tl.store(tail_errors + slot, noise * (tl.sqrt(tail * tl.minimum(tail, tl.sqrt(bar) / 2)) + tail * 0.1))


def close(
    job: Job,
    found: Probe,
    seen: Screened,
    extremes: Tensor,
    hot_stats: Tensor,
    references: Tensor,
    bars: Tensor,
    partials: Partials,
) -> tuple[Tensor, Tensor]:
    """Put the tail in the last column of `partials`, and make the labels certain in the tables.

    Returns each token's likely error in the tail, and the size of its label's row.
    """
    entries = found.entries.shape[0]
    tail_errors, label_sizes = torch.empty_like(references), torch.empty_like(references)
    _close[bars.shape](
        *(*seen, extremes, found.tokens, job.tokens.labels, found.positions),
        *(hot_stats, references, *partials[:4], partials.lse.stride(0), bars, tail_errors, label_sizes),
        *(entries, found.hot, job.head.scale),
    )
    return tail_errors, label_sizes


@kernel("row_stride", "tiles", "capacity", "first_cold", "all_pieces")
def _audit(
    report: tl.tensor,
    partial_lse: tl.tensor,
    partial_top: tl.tensor,
    row_stride: tl.tensor,
    extremes: tl.tensor,
    scale: tl.tensor,
    edges: tl.tensor,
    tiles: tl.tensor,
    capacity: tl.tensor,
    first_cold: tl.tensor,
    all_pieces: tl.tensor,
    repair: tl.tensor,
) -> None:
    probed, parts = report + tl.arange(0, PROBED), STRATA + tl.arange(0, 64)[None, :]
    t = tl.load(probed + probe.ROW * PROBED).to(tl.int64)
    label_logit = tl.load(probed + probe.LABEL_LOGIT * PROBED).to(tl.float32)
    nll = tl.load(probed + probe.NLL * PROBED).to(tl.float32)
    at, inside = t[:, None] * row_stride + parts, parts < row_stride
    odds = log_sum_exp(tl.load(partial_lse + at, inside, NOTHING), NOTHING) - label_logit
    error = softplus(odds) - nll
    # Allow half of what rounding the label's logit to bfloat16 does to stock's loss and, where the
    # log-sum-exp is a result too, of what rounding the top logit does to that.
    rounded = tl.abs(label_logit) * tl.load(probed + probe.MISS * PROBED).to(tl.float32)
    if partial_top is not None:
        top = tl.max(tl.load(partial_top + at, inside, NOTHING), 1)
        rounded = tl.minimum(rounded, tl.abs(top) * tl.exp(top - label_logit - nll))
    allowed = rounded * 2.0**-11 + nll * 2.0**-23
    worst_token, worst_entry = extremes + _WORST_TOKEN, extremes + _WORST_ENTRY
    sound = tl.sum(error * error) <= tl.sum(allowed * allowed)
    sound &= (
        _noise(tl.load(worst_token + STEP), tl.load(worst_token + ENERGY), worst_entry, scale) < _NOISIEST
    )
    sound &= tl.load(edges + tiles) <= capacity
    tl.store(repair, first_cold)
    tl.store(repair + 1, tl.where(sound, first_cold, all_pieces))


def audit(
    job: Job, found: Probe, extremes: Tensor, partials: Partials, edges: Tensor, capacity: int
) -> Tensor:
    """The edges of the pieces of `found.entries` to compute exactly after all: none, or all cold ones."""
    repair = edges.new_empty(2)
    _audit[(1,)](
        *(found.report, partials.lse, partials.top, partials.lse.stride(0), extremes),
        *(job.head.scale, edges, edges.shape[0] - 1, capacity),
        *(found.hot // ROWS.value, found.entries.shape[0] // ROWS.value, repair),
    )
    return repair
