"""The screened forward pass. It never waits for the device: a failed audit is repaired there."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from logitless.kernels.tiles import ROWS, ceil_div, round_up
from logitless.loss.job import Gradients, Job
from logitless.loss.screened import tail
from logitless.loss.screened.exact import listed_lse
from logitless.loss.screened.gradients import Declined, Saved, gradients
from logitless.loss.screened.lists import Candidates, Draw, Threshold
from logitless.loss.screened.probe import ENTRY_PADDING, Probe
from logitless.loss.screened.screen import screen, table_bytes
from logitless.loss.token_kernels import Partials, summarize

# The probability up to which an entry is taken from its int8 logit, where labels are usually missed.
_CLIP = 2.0**-9
_EXCESS_SHARES = 16
_DEFAULT_WORKSPACE = 256 * 2**20


def _held_bytes(job: Job) -> int:
    planes = 1 + job.asked.entropy + 2 * job.asked.argmax
    return table_bytes(job) * 9 // 8 + 56 * job.head.vocab + (200 + 200 * planes) * job.tokens.labels.shape[0]


def workspace_for(job: Job) -> int:
    return job.workspace or max(_DEFAULT_WORKSPACE, _held_bytes(job) + _DEFAULT_WORKSPACE // 2)


def room_for(job: Job) -> int:
    """What the workspace leaves for codes and blocks, or 0 if that is too little to work in."""
    workspace = workspace_for(job)
    room = workspace * 15 // 16 - _held_bytes(job)
    return room if room >= 2048 * job.head.dim and workspace >= 128 * job.head.vocab else 0


def forward(
    job: Job, found: Probe, room: int, forced: bool
) -> tuple[Tensor, Callable[[Job, Any], Gradients | Declined]]:
    """The statistics, and a backward pass that may decline."""
    head, tokens, entries = job.head, found.tokens, found.entries
    tiles, pieces = ceil_div(found.count, ROWS), entries.shape[0] // ROWS
    # The likeliest entries are exact for every token. They include the padding.
    hot = min(3072, round_up(head.vocab // 16 + ENTRY_PADDING, ENTRY_PADDING))
    positions, edges, stands_for = tail.first_pass(hot, entries.shape[0], job.device)

    # By column: the sampled pieces, the hot pieces, the shares of the excess over the clip, the tail.
    sampled, first_share = tail.STRATA.value, tail.STRATA.value + hot // ROWS
    partial_lse = stands_for.new_empty(job.tokens.labels.shape[0], first_share + _EXCESS_SHARES + 1)
    partials = Partials.like(partial_lse, job.asked)
    exact = partial(listed_lse, job, tokens, tiles, partials)
    exact(range(first_share), entries[positions], edges, shared=True)
    hot_stats = summarize(head, job.tokens, partials, range(sampled, first_share))
    references = tail.reference(tokens, tiles, hot_stats, partial_lse, stands_for)
    # A nearly converged batch is all tail, so the clip follows the size of its gradient.
    clip = max(_CLIP * found.miss, 1e-15)
    seen = screen(job, found, hot, references, clip, room)
    reaches, *per_token = tail.close(job, found, seen, hot, hot_stats, references, clip, partials)

    # A norm's byte is read as its middle, hence the margin.
    large = Draw(Candidates(seen.by_entry, entries, seen.entry_facts, reaches), Threshold(clip * 0.8, hot))
    capacity = min(tiles * pieces, room // (4 * ROWS + 4))
    rows, _, _, edges = large.write(capacity)
    shares = range(first_share, first_share + _EXCESS_SHARES)
    exact(shares, rows, edges, floors=(references, math.log(clip)))
    repair = tail.audit(job, found, seen, hot, partial_lse, edges, capacity)
    exact(range(first_share, shares.stop + 1), entries, repair, shared=True)
    stats = summarize(head, job.tokens, partials, range(sampled, shares.stop + 1))
    saved = Saved(stats, found, seen, (seen.token_facts, references, *per_token), repair, room, forced)
    return stats, partial(gradients, saved)
