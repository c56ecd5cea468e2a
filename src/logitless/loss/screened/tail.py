"""Per-token steps around the screen: its reference, the sum of its tail, and the audit of the result."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.product import LOG2E, ROWS
from logitless.kernels.quantize import ENERGY, SIZE, STEP
from logitless.kernels.softmax import NOTHING, log1p_exp_negative, log_sum_exp
from logitless.loss.job import Job
from logitless.loss.screened import probe
from logitless.loss.screened.lists import CERTAIN
from logitless.loss.screened.probe import PROBED, Probe
from logitless.loss.screened.screen import Screened
from logitless.loss.token_kernels import LABEL_LOGIT, LSE, STAT_COLUMNS, TOP_LOGIT, Partials

STRATA = tl.constexpr(8)
# The standard deviation of an int8 logit, for the worst pair, past which a large one could be missed.
_NOISIEST = tl.constexpr(1.0)


@lru_cache(maxsize=16)
def first_pass(hot: int, entries: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """What every token computes before the screen: a sample of the tail, then the hot entries.

    Returns their positions, the edges of that one list, and how many entries one of each sampled piece's
    stands for. The sample thins out geometrically, as the probability does.
    """
    count, piece = STRATA.value * ROWS.value, ROWS.value
    edges = [hot * (entries / hot) ** (i / count) for i in range(count + 1)]
    # Counting three quarters keeps the reference below the truth for nearly every token.
    stands_for = [0.75 * (edges[i + piece] - edges[i]) / piece for i in range(0, count, piece)]
    return (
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
    references: tl.tensor,
) -> None:
    slot, strata = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, STRATA)
    token = tl.load(tokens + slot)
    t = tl.maximum(token, 0).to(tl.int64)
    hot_lse = tl.load(hot_stats + t * STAT_COLUMNS + LSE)
    sampled = tl.exp(tl.load(partial_lse + t[:, None] * row_stride + strata[None, :]) - hot_lse[:, None])
    # One likely entry in the sample must not stand for hundreds.
    tail = tl.sum(tl.minimum(sampled, 2.0**-8) * tl.load(stands_for + strata)[None, :], 1)
    tl.store(references + slot, tl.where(token >= 0, hot_lse + tl.log(1 + tail), float("inf")))


def reference(
    tokens: Tensor, tiles: int, hot_stats: Tensor, partial_lse: Tensor, stands_for: Tensor
) -> Tensor:
    """Each token's log-sum-exp, estimated from below. One far too low would inflate its tile's norms."""
    references = hot_stats.new_empty(tiles * ROWS.value)
    _reference[(tiles,)](tokens, hot_stats, partial_lse, partial_lse.stride(0), stands_for, references)
    return references


@triton.jit
def _noise(token_step: tl.tensor, token_energy: tl.tensor, entry: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """An int8 logit's standard deviation: rounding has a variance of a twelfth of the step's square."""
    entry_step = tl.load(entry + STEP)
    variance = token_step * token_step * tl.load(entry + ENERGY) + token_energy * entry_step * entry_step
    return tl.sqrt(variance / 12) * tl.abs(scale)


@kernel("row_stride", "padding")
def _close(
    by_entry: tl.tensor,
    by_token: tl.tensor,
    tails: tl.tensor,
    token_facts: tl.tensor,
    entry_facts: tl.tensor,
    mean_entry: tl.tensor,
    tokens: tl.tensor,
    labels: tl.tensor,
    positions: tl.tensor,
    padding: tl.tensor,
    hot_stats: tl.tensor,
    references: tl.tensor,
    partial_lse: tl.tensor,
    partial_entropy: tl.tensor,
    partial_top: tl.tensor,
    partial_argmax: tl.tensor,
    row_stride: tl.tensor,
    reaches: tl.tensor,
    tail_errors: tl.tensor,
    label_sizes: tl.tensor,
    all_entries: tl.tensor,
    hot: tl.tensor,
    clip: tl.tensor,
    scale: tl.tensor,
) -> None:
    tile, all_tokens = tl.program_id(0), tl.num_programs(0) * ROWS
    slot = tile * ROWS + tl.arange(0, ROWS)
    token = tl.load(tokens + slot)
    t, live = tl.maximum(token, 0).to(tl.int64), token >= 0
    position = tl.load(positions + padding + tl.load(labels + t, live, 0))
    tl.store(by_entry + tile.to(tl.int64) * all_entries + position, CERTAIN, live)
    if by_token is not None:
        tl.store(by_token + position // ROWS * all_tokens + slot, CERTAIN, live)
    tl.store(label_sizes + slot, tl.load(entry_facts + all_entries * SIZE + position))

    reference = tl.load(references + slot)
    log_label = tl.maximum(tl.load(hot_stats + t * STAT_COLUMNS + LABEL_LOGIT) - reference, -200.0)
    label_share = tl.where(position >= hot, tl.minimum(tl.exp(log_label), clip), 0.0)
    tail = tl.maximum(tl.load(tails + slot) - label_share, 0.0)
    facts = token_facts + slot
    noise = _noise(
        tl.load(facts + all_tokens * STEP), tl.load(facts + all_tokens * ENERGY), mean_entry, scale
    )
    # Noise in a logit raises the mean of its exponential, and favours the logits that it raised.
    at, log_tail = (t + 1) * row_stride - 1, tl.log(tail) - noise * noise / 2
    tl.store(partial_lse + at, log_tail + reference, live)
    if partial_entropy is not None:
        mean = (tl.load(tails + all_tokens + slot) / LOG2E - label_share * log_label) / tail
        tl.store(
            partial_entropy + at, log_tail - tl.minimum(tl.maximum(mean, -100.0), 100.0) + noise * noise, live
        )
    reach = tl.full((), 1.0, tl.float32)
    if partial_top is not None:
        tl.store(partial_top + at, NOTHING, live)
        tl.store(partial_argmax + at, 0.0, live)
        # Whatever might beat a token's best hot entry must be computed exactly, even if below the clip.
        rival = tl.load(hot_stats + t * STAT_COLUMNS + TOP_LOGIT) - reference - 6 * noise
        reach = tl.max(tl.where(live, tl.minimum(tl.maximum(clip * tl.exp(-rival), 1.0), 1e15), 1.0))
    tl.store(reaches + tile, reach)
    # Errors are independent between entries of at most `clip`, but for a small share in common.
    tl.store(tail_errors + slot, noise * (tl.sqrt(tail * tl.minimum(tail, clip)) + tail * 0.1))


def close(
    job: Job,
    found: Probe,
    seen: Screened,
    hot: int,
    hot_stats: Tensor,
    references: Tensor,
    clip: float,
    partials: Partials,
) -> tuple[Tensor, Tensor, Tensor]:
    """Put the tail in the last column of `partials`, and make the labels certain in the tables.

    Returns how far below the clip each tile must look, each token's likely error in the tail, and the
    size of its label's row.
    """
    entries = found.entries.shape[0]
    padding = entries - job.head.vocab
    order = torch.arange(entries, device=job.device)
    positions = torch.empty_like(order).scatter_(0, found.entries.long().add_(padding), order)
    tail_errors, label_sizes = torch.empty_like(references), torch.empty_like(references)
    reaches = references.new_empty(seen.by_entry.shape[0])
    _close[reaches.shape](
        *(*seen, seen.entry_facts.mean(1), found.tokens, job.tokens.labels, positions, padding),
        *(hot_stats, references, *partials[:4], partials.lse.stride(0), reaches, tail_errors, label_sizes),
        *(entries, hot, clip, job.head.scale),
    )
    return reaches, tail_errors, label_sizes


@kernel("row_stride", "tiles", "capacity", "first_cold", "all_pieces")
def _audit(
    report: tl.tensor,
    partial_lse: tl.tensor,
    row_stride: tl.tensor,
    worst_token: tl.tensor,
    worst_entry: tl.tensor,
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
    odds = log_sum_exp(
        tl.load(partial_lse + t[:, None] * row_stride + parts, parts < row_stride, NOTHING), NOTHING
    )
    odds -= label_logit
    error = tl.where(odds > 0, odds, 0.0) + log1p_exp_negative(tl.abs(odds)) - nll
    # Half of what rounding the label's logit to bfloat16 does to stock's loss.
    allowed = (
        tl.abs(label_logit) * tl.load(probed + probe.MISS * PROBED).to(tl.float32) * 2.0**-11 + nll * 2e-6
    )
    sound = tl.sum(error * error) <= tl.sum(allowed * allowed)
    sound &= (
        _noise(tl.load(worst_token + STEP), tl.load(worst_token + ENERGY), worst_entry, scale) < _NOISIEST
    )
    sound &= tl.load(edges + tiles) <= capacity
    tl.store(repair, first_cold)
    tl.store(repair + 1, tl.where(sound, first_cold, all_pieces))


def audit(
    job: Job, found: Probe, seen: Screened, hot: int, partial_lse: Tensor, edges: Tensor, capacity: int
) -> Tensor:
    """The edges of the pieces of `found.entries` to compute exactly after all: none, or all cold ones."""
    repair = edges.new_empty(2)
    _audit[(1,)](
        *(
            found.report,
            partial_lse,
            partial_lse.stride(0),
            seen.token_facts.amax(1),
            seen.entry_facts.amax(1),
        ),
        *(job.head.scale, edges, edges.shape[0] - 1, capacity),
        *(hot // ROWS.value, found.entries.shape[0] // ROWS.value, repair),
    )
    return repair
