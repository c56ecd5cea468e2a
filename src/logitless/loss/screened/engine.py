"""The screened forward pass and its guard."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.kernels.tiles import ROWS, round_down, round_up
from logitless.loss.job import LABEL_LOGIT, LSE, MISS, NLL, Gradients, Job
from logitless.loss.screened import lists
from logitless.loss.screened.exact import CAPPED_CENTRE, listed_lse
from logitless.loss.screened.gradients import Saved, gradients
from logitless.loss.screened.lists import CERTAIN, Candidates, Lists
from logitless.loss.screened.probe import Probe
from logitless.loss.screened.screen import WIDEST_TILE, Screened, screen, table_bytes
from logitless.loss.token_kernels import summarize

# The share of a token's probability up to which an entry is taken from its int8 logit.
_CLIP = 2.0**-9
# The standard deviation of an int8 logit, for the worst pair, past which a large one could be missed.
_NOISIEST = 1.0
_EXCESS_SHARES = 16


def room_for(job: Job, workspace: int) -> int:
    """What is left for codes and blocks beside the tables and the per-row vectors."""
    return workspace * 15 // 16 - table_bytes(job) - 48 * job.head.vocab - 400 * len(job.tokens.labels)


def hot_entries(vocab: int) -> int:
    """How many of the likeliest entries are computed exactly for every token."""
    return min(4096, round_up(vocab // 16 + WIDEST_TILE, WIDEST_TILE))


def forward(
    job: Job, active: Tensor, found: Probe, room: int, forced: bool
) -> tuple[Tensor, Callable[[Job, Tensor], Gradients | None]] | None:
    """The statistics and the backward pass, or None if the guard rejects the int8 logits."""
    head, labels = job.head, job.tokens.labels[active]
    tokens = F.pad(active.int(), (0, -job.count % ROWS), value=-1)
    # Likeliest first, so that a block's entries matter to the same tokens. The padding goes in front,
    # among the hot entries, whose int8 logits are never summed.
    likelihood = found.mean_logits.index_put_((labels,), found.mean_logits[labels] + 1e3)
    entries = F.pad(
        likelihood.argsort(descending=True, stable=True).int(), (-head.vocab % WIDEST_TILE, 0), value=-1
    )
    hot, tiles = hot_entries(head.vocab), len(tokens) // ROWS

    # Columns: the hot entries by piece, the excess over the clip by share, and the clipped tail.
    partial_lse = found.nll.new_empty(len(job.tokens.labels), hot // ROWS + _EXCESS_SHARES + 1)
    of_hot, of_excess = partial_lse[:, : hot // ROWS], partial_lse[:, hot // ROWS : -1]
    no_floor = found.nll.new_full(tokens.shape, -torch.inf)
    listed_lse(
        job,
        tokens,
        Lists(entries, no_floor, tokens.new_zeros(tiles), tokens.new_full((tiles,), hot)),
        hot,
        no_floor,
        of_hot,
    )
    absent = tokens < 0
    hot_stats = summarize(head, job.tokens, of_hot)[tokens]
    # A nearly converged batch is all tail, so the clip follows the size of its gradient.
    clip = (torch.linalg.vector_norm(hot_stats[: job.count, MISS]) * (_CLIP / job.count**0.5)).clamp_(
        min=1e-15
    )
    seen = screen(
        job, found, tokens, entries, hot, hot_stats[:, LSE].masked_fill(absent, torch.inf), clip, room
    )
    by_entry, by_token = seen.norms

    # Exact logits add what lies above the clip. A norm's byte is read as its middle, hence the margin.
    cold = torch.zeros_like(seen.entry_facts.scale)
    cold[:hot] = -torch.inf
    capacity = min(len(entries), round_down(room // (4 * tiles), ROWS))
    no_gain = cold.new_zeros(tiles)
    large = lists.above(Candidates(by_entry, entries, cold, no_gain), clip * 0.8, capacity)
    listed_lse(job, tokens, large, capacity, seen.reference + clip.log(), of_excess)

    noise, worst_noise = _logit_noise(seen, abs(head.scale), head.dim)
    position = torch.empty(len(entries), dtype=torch.int64, device=job.device)
    position[entries.long()] = torch.arange(len(entries), device=job.device)
    label_position, slot = position[labels], torch.arange(job.count, device=job.device)
    reference = seen.reference[: job.count]
    label_share = (hot_stats[: job.count, LABEL_LOGIT] - reference).exp().clamp_(max=clip) * (
        label_position >= hot
    )
    # Noise in a logit raises the mean of its exponential.
    tail = (seen.tail[: job.count] - label_share).clamp_(min=0) * torch.exp(-noise[: job.count].square() / 2)
    partial_lse[active, -1] = tail.log() + reference
    stats = summarize(head, job.tokens, partial_lse)

    audit_error = torch.linalg.vector_norm(stats[found.rows, NLL] - found.nll) / len(found.rows) ** 0.5
    sound = (audit_error <= found.stock_error / 2 + 2e-6 * found.nll.mean()) & (worst_noise < _NOISIEST)
    sound &= large.counts.max() <= capacity
    del large
    saved = None
    if any(job.needs):
        by_entry[slot // ROWS, label_position] = CERTAIN
        if by_token is not None:
            by_token[label_position // ROWS, slot] = CERTAIN
        saved = _for_backward(job, seen, stats, tokens, entries, label_position, noise, clip, room, forced)
    return (stats, partial(gradients, saved)) if sound else None  # type: ignore[arg-type]


def _logit_noise(seen: Screened, scale: float, dim: int) -> tuple[Tensor, Tensor]:
    """The standard deviation of each token's int8 logits, and a bound on that of any one logit."""
    tokens, entries = seen.token_facts, seen.entry_facts
    token_step, entry_step = tokens.scale.square(), entries.scale.square()
    # A rounding error is uniform within a step, so its variance is a twelfth of the step's square.
    typical = token_step * entries.energy.mean() + tokens.energy * entry_step.mean()
    worst = token_step.max() * entries.energy.max() + tokens.energy.max() * entry_step.max()
    return (typical / 12).sqrt_() * scale, (worst / 12).sqrt_() * scale


def _for_backward(
    job: Job,
    seen: Screened,
    stats: Tensor,
    tokens: Tensor,
    entries: Tensor,
    label_position: Tensor,
    noise: Tensor,
    clip: Tensor,
    room: int,
    forced: bool,
) -> Saved:
    """Everything that does not wait for the upstream gradient, made while the screen is still running."""
    absent = tokens < 0
    token_stats = stats[tokens].masked_fill_(absent[:, None], 0)
    log_unit = (seen.reference - token_stats[:, LSE]).masked_fill_(absent, -torch.inf)

    entry_size = seen.entry_facts.spread
    if job.head.softcap is not None:
        entry_size = entry_size + seen.weight_mean.square().sum() * CAPPED_CENTRE**2
    weight_energy = entry_size.mean().clamp_(min=1e-30)
    entry_gain = (entry_size / weight_energy).log2_().masked_fill_(entries < 0, -torch.inf)
    label_size = F.pad(seen.entry_facts.spread[label_position] / weight_energy, (0, len(tokens) - job.count))
    token_size = seen.token_facts.spread + seen.hidden_mean.square().sum()
    hidden_energy = token_size.mean().clamp_(min=1e-30)
    # The bias's gradient takes as much from a small hidden state as from a large one.
    token_size = (token_size / hidden_energy).clamp_(min=0.5 if job.needs.bias else 0)

    # The tail's errors: independent between entries of at most `clip`, and a small share in common.
    tail = seen.tail.masked_fill(absent, 0)
    loss_error = noise * log_unit.exp() * ((tail * tail.clamp(max=clip)).sqrt() + tail * 0.1)

    by_entry, by_token = seen.norms
    return Saved(
        stats=stats,
        token_stats=token_stats,
        for_hidden=Candidates(by_entry, entries, entry_gain, entry_gain),
        for_head=None
        if by_token is None
        else Candidates(by_token, tokens, noise, noise.new_zeros(len(by_token))),
        token_gain=log_unit * (2 * 1.4426950408889634),
        token_size=token_size,
        label_size=label_size,
        loss_error=loss_error,
        hidden_energy=hidden_energy,
        weight_energy=weight_energy,
        weight_mean=seen.weight_mean,
        tokens=tokens,
        entries=entries,
        seed=token_stats[:, LSE].view(torch.int32).sum(dtype=torch.int32),
        room=room,
        forced=forced,
    )
