"""The tail that the screen summed: its noise, and its place among the exact results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.product import LOG2E, ROWS
from logitless.kernels.quantize import ENERGY, FACTS, SIZE, STEP
from logitless.kernels.softmax import NOTHING
from logitless.loss.job import Job
from logitless.loss.screened.lists import CERTAIN
from logitless.loss.screened.probe import Probe
from logitless.loss.screened.screen import Screened
from logitless.loss.token_kernels import LABEL_LOGIT, STAT_COLUMNS, Partials

# Where `extremes` has each row of facts.
WORST_TOKEN, WORST_ENTRY, _MEAN_ENTRY = (tl.constexpr(row * FACTS) for row in range(3))


@triton.jit
def logit_noise(
    token_step: tl.tensor, token_energy: tl.tensor, entry: tl.tensor, scale: tl.tensor
) -> tl.tensor:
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
    tl.store(out + WORST_ENTRY + fact, tl.max(worst))
    tl.store(out + _MEAN_ENTRY + fact, tl.sum(total) / entries)
    worst = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, tokens, BLOCK):
        x = tl.load(token_facts + fact * tokens + start + k, start + k < tokens, 0.0)
        sound = (x == x) & (tl.load(tails + start + k, start + k < tokens, 0.0) >= 0)  # NaN after an overflow
        worst = tl.maximum(worst, tl.where(sound, x, float("inf")))
    tl.store(out + WORST_TOKEN + fact, tl.max(worst))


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
    noise = logit_noise(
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
