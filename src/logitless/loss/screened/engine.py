"""The screened forward pass. It waits only for the probe: a failed audit is repaired on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from logitless.kernels.tiles import ROWS, ceil_div
from logitless.loss.job import Gradients, Job
from logitless.loss.screened import tail
from logitless.loss.screened.exact import listed_lse
from logitless.loss.screened.gradients import Declined, Saved, gradients
from logitless.loss.screened.lists import Candidates, Draw, Threshold
from logitless.loss.screened.probe import Probe, Verdict, probe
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
    room = max(_DEFAULT_WORKSPACE // 2, 512 * job.count)  # a hot block's list names every token
    return job.workspace or max(_DEFAULT_WORKSPACE, _held_bytes(job) + room)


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


class Begun(NamedTuple):
    found: Probe
    verdict: Callable[[], Verdict]
    # By column: the sampled pieces, the hot pieces, the shares of the large cold entries, the tail.
    partials: Partials


def begin(job: Job) -> Begun:
    """Probe, and give the device what every token needs, to work on while the host weighs the verdict."""
    found, verdict = probe(job)
    positions, edges, stands_for = tail.first_pass(found.hot, found.entries.shape[0], job.device)
    total, pieces = job.tokens.labels.shape[0], positions.shape[0] // ROWS
    partials = Partials.like(stands_for.new_empty(total, pieces + _LIST_SHARES + 1), job.asked)
    first = found.entries.index_select(0, positions)
    listed_lse(job, found.tokens, ceil_div(total, ROWS), partials, range(pieces), first, edges, shared=True)
    return Begun(found, verdict, partials)


def forward(
    job: Job, begun: Begun, room: int, forced: bool
) -> tuple[Tensor, Callable[[Job, Any], Gradients | Declined]]:
    """The statistics, and a backward pass that may decline."""
    found, verdict, partials = begun.found, begun.verdict(), begun.partials
    head, tokens, entries, hot = job.head, found.tokens, found.entries, found.hot
    tiles, pieces = ceil_div(verdict.counted, ROWS), entries.shape[0] // ROWS
    sampled, first_share = tail.STRATA.value, tail.STRATA.value + hot // ROWS
    exact = partial(listed_lse, job, tokens, tiles, partials)
    hot_stats = summarize(head, job.tokens, partials, range(sampled, first_share))
    # A nearly converged batch is all tail, so what is faint follows the size of its gradient.
    faint = (_FAINT if job.objective.scalar else _PER_TOKEN_FAINT) * verdict.miss
    references, bars = tail.reference(job, found, tiles, hot_stats, partials.lse, faint)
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
