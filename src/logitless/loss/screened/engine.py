"""The screened forward pass. It waits only for the probe: a failed audit is repaired on the device."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from logitless.kernels.launch import fetch
from logitless.kernels.replay import replayed
from logitless.kernels.tiles import ROWS, ceil_div
from logitless.loss.job import Gradients, Job
from logitless.loss.screened import tail
from logitless.loss.screened.audit import audit
from logitless.loss.screened.exact import listed_lse
from logitless.loss.screened.first_pass import STRATA, FirstPass, first_pass, reference
from logitless.loss.screened.gains import Saved
from logitless.loss.screened.gradients import Declined, gradients
from logitless.loss.screened.lists import Candidates, Threshold, choose, write
from logitless.loss.screened.probe import Look, Probe, Verdict, arrange, look, verdict
from logitless.loss.screened.screen import Screened, screen, table_bytes
from logitless.loss.token_kernels import Partials, summarize

# An entry is left to its int8 logits while its probabilities over a tile have a norm below this, where
# labels are usually missed. Per-token results, whose errors do not average out, take the lower figure.
_FAINT, _PER_TOKEN_FAINT = 2.0**-8.5, 2.0**-11
_LIST_SHARES = 16
# From here on the first pass is so small a part that it may start before the verdict, and be wasted.
_EAGER_VOCAB = 100_000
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


class _Opening(NamedTuple):
    found: Probe
    # By column: the sampled pieces, the hot pieces, the shares of the large cold entries, the tail.
    partials: Partials
    first: FirstPass
    first_entries: Tensor


class Begun(NamedTuple):
    opening: _Opening
    verdict: Callable[[], Verdict]  # waits for the device


def begin(job: Job) -> Begun:
    """Probe, and leave the device some work for while the host weighs the verdict."""
    job, vocab = job._replace(active=None), job.head.vocab
    first_look = look(None, job)
    fetched, order = fetch(first_look.report), first_look.keys.argsort(stable=True)
    opening = _open(None, job, first_look, order, first_pass(vocab, job.device))
    return Begun(opening, cache(lambda: verdict(fetched(), vocab)))


@replayed
def _open(_: None, job: Job, first_look: Look, order: Tensor, first: FirstPass) -> _Opening:
    found, entries = arrange(job, first_look, order, first.positions)
    pieces = entries.shape[0] // ROWS
    partials = Partials.like(found.frames.new_empty(job.count, pieces + _LIST_SHARES + 1), job.asked)
    opening = _Opening(found, partials, first, entries)
    if job.head.vocab >= _EAGER_VOCAB:
        _run_first_pass(job, opening)
    return opening


def _run_first_pass(job: Job, opening: _Opening) -> None:
    found, partials, first, entries = opening
    tiles, columns = ceil_div(job.count, ROWS), range(entries.shape[0] // ROWS)
    listed_lse(job, found.tokens, tiles, partials, columns, entries, first.edges, shared=True)


def forward(
    job: Job, begun: Begun, room: int, forced: bool
) -> tuple[Tensor, Callable[[Job, Any], Gradients | Declined]]:
    """The statistics, and a backward pass that may decline."""
    counted, _, miss, _ = begun.verdict()
    job, tiles = job._replace(active=None), ceil_div(counted, ROWS)
    # A nearly converged batch is all tail, so what is faint follows the size of its gradient.
    faint = (_FAINT if job.objective.scalar else _PER_TOKEN_FAINT) * miss
    scanned = _scan(faint, job, begun.opening, tiles, _room_before_gradients(job, room))
    saved = _finish(None, job, begun.opening, scanned, room)
    return saved.stats, partial(gradients, saved, room, forced)


class _Scanned(NamedTuple):
    hot_stats: Tensor
    references: Tensor
    bars: Tensor
    seen: Screened


def _hot_columns(found: Probe) -> range:
    return range(STRATA.value, STRATA.value + found.hot // ROWS)


@replayed
def _scan(faint: float, job: Job, opening: _Opening, tiles: int, room: int) -> _Scanned:
    found, partials, first, _ = opening
    if job.head.vocab < _EAGER_VOCAB:
        _run_first_pass(job, opening)
    hot_stats = summarize(job.head, job.tokens, partials, _hot_columns(found))
    references, bars = reference(job, found, tiles, hot_stats, partials.lse, first.stands_for, faint)
    return _Scanned(hot_stats, references, bars, screen(job, found, references, bars, room))


@replayed
def _finish(_: None, job: Job, opening: _Opening, scanned: _Scanned, room: int) -> Saved:
    (found, partials), (hot_stats, references, bars, seen) = opening[:2], scanned
    tiles, hot, extremes = bars.shape[0], _hot_columns(found), tail.extremes_of(seen)
    candidates = Candidates(seen.by_entry, found.entries, seen.entry_facts, bars)
    large = choose(candidates, Threshold(found.hot))
    tail_errors, label_sizes = tail.close(job, found, seen, extremes, hot_stats, references, bars, partials)

    capacity = min(seen.by_entry.numel() // ROWS, room // (4 * ROWS + 4))
    lists = write(candidates, large, capacity, range(tiles), boosted=False)
    exact = partial(listed_lse, job, found.tokens, tiles, partials)
    shares = range(hot.stop, hot.stop + _LIST_SHARES)
    exact(shares, lists.rows, lists.edges)
    repair = audit(job, found, extremes, partials, lists.edges, capacity)
    exact(range(shares.start, shares.stop + 1), found.entries, repair, shared=True)
    stats = summarize(job.head, job.tokens, partials, range(hot.start, shares.stop + 1))
    return Saved(stats, found, seen, references, tail_errors, label_sizes, repair)
