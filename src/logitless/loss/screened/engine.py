"""The screened forward pass. It never waits for the device: a failed audit is repaired there."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from logitless.kernels.tiles import ROWS, ceil_div
from logitless.loss.job import Gradients, Job
from logitless.loss.screened import tail
from logitless.loss.screened.exact import listed_lse
from logitless.loss.screened.gradients import Declined, Saved, gradients
from logitless.loss.screened.lists import Candidates, Draw, Threshold
from logitless.loss.screened.probe import Probe
from logitless.loss.screened.screen import screen, table_bytes
from logitless.loss.token_kernels import Partials, summarize

# An entry is left to its int8 logits while its probabilities over a tile have a norm below this, where
# labels are usually missed. Per-token results, whose errors do not average out, take the lower figure.
_FAINT, _PER_TOKEN_FAINT = 2.0**-8.5, 2.0**-11
_LIST_SHARES = 16
_DEFAULT_WORKSPACE = 256 * 2**20


def _held_bytes(job: Job) -> int:
    planes = 1 + job.asked.entropy + 2 * job.asked.argmax
    return table_bytes(job) * 9 // 8 + 24 * job.head.vocab + (200 + 200 * planes) * job.tokens.labels.shape[0]


def workspace_for(job: Job) -> int:
    return job.workspace or max(_DEFAULT_WORKSPACE, _held_bytes(job) + _DEFAULT_WORKSPACE // 2)


def room_for(job: Job) -> int:
    """What the workspace leaves for codes and blocks, or 0 if that is too little to work in."""
    workspace = workspace_for(job)
    room = workspace * 15 // 16 - _held_bytes(job)
    enough = room >= max(2048 * job.head.dim, 32 * job.head.vocab) and workspace >= 128 * job.head.vocab
    return room if enough else 0


def _room_before_gradients(job: Job, room: int) -> int:
    """A tight workspace may borrow what backward will allocate for the gradients.

    Per-token results do not, because their bits must be the same without gradients.
    """
    gradient_bytes = sum(
        x.nbytes for x, need in zip(job.inputs(), job.needs, strict=True) if need and x is not None
    )
    return max(room, min(room + gradient_bytes * job.objective.scalar, _DEFAULT_WORKSPACE // 2))


def forward(
    job: Job, found: Probe, room: int, forced: bool
) -> tuple[Tensor, Callable[[Job, Any], Gradients | Declined]]:
    """The statistics, and a backward pass that may decline."""
    head, tokens, entries = job.head, found.tokens, found.entries
    tiles, pieces = ceil_div(found.counted, ROWS), entries.shape[0] // ROWS
    hot = found.hot
    positions, edges, stands_for = tail.first_pass(hot, entries.shape[0], job.device)

    # By column: the sampled pieces, the hot pieces, the shares of the large cold entries, the tail.
    sampled, first_share = tail.STRATA.value, tail.STRATA.value + hot // ROWS
    partial_lse = stands_for.new_empty(job.tokens.labels.shape[0], first_share + _LIST_SHARES + 1)
    partials = Partials.like(partial_lse, job.asked)
    exact = partial(listed_lse, job, tokens, tiles, partials)
    exact(range(first_share), entries[positions], edges, shared=True)
    hot_stats = summarize(head, job.tokens, partials, range(sampled, first_share))
    # A nearly converged batch is all tail, so what is faint follows the size of its gradient.
    faint = (_FAINT if job.objective.scalar else _PER_TOKEN_FAINT) * found.miss
    references, bars = tail.reference(job, tokens, tiles, hot_stats, partial_lse, stands_for, faint)
    seen = screen(job, found, references, bars, _room_before_gradients(job, room))
    large = Draw(Candidates(seen.by_entry, entries, seen.entry_facts, bars), Threshold(hot))
    per_token = tail.close(job, found, seen, hot_stats, references, bars, partials)

    capacity = min(tiles * pieces, room // (4 * ROWS + 4))
    rows, _, _, edges = large.write(capacity)
    shares = range(first_share, first_share + _LIST_SHARES)
    exact(shares, rows, edges)
    repair = tail.audit(job, found, seen, partials, edges, capacity)
    exact(range(first_share, shares.stop + 1), entries, repair, shared=True)
    stats = summarize(head, job.tokens, partials, range(sampled, shares.stop + 1))
    saved = Saved(stats, found, seen, (seen.token_facts, references, *per_token), repair, room, forced)
    return stats, partial(gradients, saved)
