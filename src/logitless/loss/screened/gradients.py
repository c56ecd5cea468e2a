"""The screened backward pass: draw within a variance budget, sum, and check the result against it."""

import math
from bisect import bisect_right
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.kernels.launch import fetch
from logitless.kernels.quantize import SIZE
from logitless.kernels.replay import replayed
from logitless.kernels.tiles import ROWS, round_up
from logitless.loss.job import Gradients, Job, Upstream
from logitless.loss.screened.gains import Gains, Saved, weigh
from logitless.loss.screened.ledger import ENERGY, HEAD, HIDDEN, SHARED, VARIANCE, Reading, readings_of
from logitless.loss.screened.lists import LIST_PIECE_BYTES, Budget, Candidates, Chosen, Lists, choose, write
from logitless.loss.screened.sums import PIECE_BYTES, Batch, ListedSums

# Relative errors from drawing. Rounding to bfloat16 adds 0.25% in quadrature. The hidden gradient's
# variance is an upper bound, and so may aim higher.
_AIM = {HIDDEN.value: 0.0075, HEAD.value: 0.0065}
_LIMIT = 0.009
# Every block of entries sums over about this share of the tokens at least, however faint it is, because
# Adam scales each row's gradient up to full size.
FEWEST_TOKENS = 1 / 32
# Beyond this share of all pairs, the dense engine's regular products win.
_DENSEST = 0.6
# The share of each side's lists that usually holds enough of its energy to prove the bound.
_TELLING_SHARE = {HIDDEN.value: 0.8, HEAD.value: 0.05}


class Declined(NamedTuple):
    stats: Tensor | None  # forward's, if they are accurate enough for the dense engine's backward


class _Side(NamedTuple):
    """One gradient's draws."""

    chosen: Chosen
    lists: Lists


class _Drawn(NamedTuple):
    hidden: _Side | None
    head: _Side | None
    sums: ListedSums


def gradients(saved: Saved, room: int, forced: bool, job: Job, grad: Any) -> Gradients | Declined:
    """The gradients, unless drawing cannot hold its error or would be slower than not."""
    head, needs = job.head, job.needs
    upstream = job.objective.upstream(saved.stats, job.tokens.labels, grad)
    out = Gradients(
        job.per_token(head.dim, head.weight.dtype) if needs.hidden else None,
        torch.empty_like(head.weight) if needs.weight else None,
        saved.stats.new_empty(head.vocab) if needs.bias else None,
    )
    job = job._replace(active=None)
    gains = weigh(job, saved, upstream)

    # For each gradient still to make, the variance to aim for as a share of its expected energy.
    shares = {
        side.value: _AIM[side.value] ** 2
        for side, need in ((HIDDEN, needs.hidden), (HEAD, needs.head))
        if need
    }
    for _ in range(2):
        readings = _attempt(job, saved, upstream, gains, shares, room, forced, out)
        if readings is None:
            break
        failed = {side: readings[side] for side in shares if not readings[side].within(_LIMIT)}
        if not failed:
            return out
        # Terms that cancel, as duplicate rows' do, leave a smaller gradient than was planned for.
        if not all(0 < reading.energy < reading.expected_energy for reading in failed.values()):
            break
        shares = {
            side: _AIM[side] ** 2 * reading.energy / reading.expected_energy
            for side, reading in failed.items()
        }
    readings = readings_of(gains.ledger.table.tolist(), needs)
    return Declined(saved.stats if all(readings[side].inherits_within(_LIMIT) for side in shares) else None)


def _attempt(
    job: Job,
    saved: Saved,
    upstream: Upstream,
    gains: Gains,
    shares: dict[int, float],
    room: int,
    forced: bool,
    out: Gradients,
) -> list[Reading] | None:
    """Fill the gradients in `shares` and read the ledger, unless their lists are too long.

    The host waits twice, and both times the device has products to work on meanwhile.
    """
    ledger, all_pieces = gains.ledger, saved.seen.by_entry.numel() // ROWS
    first, last = min(shares), max(shares)
    guess = min(all_pieces, room // 16 // LIST_PIECE_BYTES + 1)  # the pieces that are written at once
    most = min(guess, (room - len(shares) * guess * LIST_PIECE_BYTES) // (PIECE_BYTES + LIST_PIECE_BYTES))
    aims = shares.get(HIDDEN.value), shares.get(HEAD.value)
    *sides, sums = _draw(None, job, saved, upstream, gains, *aims, guess, most)
    chosen = {side: drawn.chosen for side, drawn in enumerate(sides) if drawn}
    lists = {side: drawn.lists for side, drawn in enumerate(sides) if drawn}
    fetched = {side: fetch(lists[side].edges) for side in shares}
    # Once these lists' energy proves the bound, the host may go on while the device sums the others.
    pauses = {side: len(chosen[side].lengths) for side in shares}
    if not job.needs.bias:
        pauses[last] = math.ceil(pauses[last] * _TELLING_SHARE[last])
    # The first batch starts before its size is known.
    sums.weigh(first == HIDDEN.value, lists[first], Batch(range(pauses[first]), range(most)))

    edges = {side: wait() for side, wait in fetched.items()}
    too_dense = sum(edges[side][-1] for side in shares) > _DENSEST * all_pieces * len(shares)
    batches = {side: _batches(edges[side], most, pauses[side]) for side in shares}
    if (too_dense and not forced) or not all(batches.values()):
        return None

    early, unit = None, ledger.row(SHARED.value)
    for side in shares:
        lengths = chosen[side].lengths
        for batch in batches[side]:
            own = lists[side]
            if batch.pieces.stop > guess:
                batch = Batch(batch.lists, range(len(batch.pieces)))
                own = write(_candidates(saved, gains, side), chosen[side], len(batch.pieces), batch.lists)
            if batch is not batches[first][0]:
                sums.weigh(side == HIDDEN.value, own, batch)
            terms = sums.combine(side == HIDDEN.value, own, lengths, batch, unit, out)
            if batch.lists.stop in (pauses[side], len(lengths)):
                ledger.enter(side, ENERGY, sums.energies, terms)
                if side == HEAD.value and out.bias is not None:
                    ledger.enter_bias(out.bias, job.head.scale)
            if (side, batch.lists.stop) == (last, pauses[last]):
                early = fetch(ledger.table)
    assert early is not None
    readings = readings_of(early(), job.needs)
    proven = all(readings[side].within(_LIMIT) for side in shares)
    return readings if proven else readings_of(ledger.table.tolist(), job.needs)


def _candidates(saved: Saved, gains: Gains, side: int) -> Candidates:
    found, seen = saved.found, saved.seen
    if side == HIDDEN.value:
        return Candidates(seen.by_entry, found.entries, seen.entry_facts[SIZE.value], gains.of_tiles)
    assert seen.by_token is not None
    return Candidates(seen.by_token, found.tokens, gains.of_tokens, gains.of_blocks)


@replayed
def _draw(
    _: None,
    job: Job,
    saved: Saved,
    upstream: Upstream,
    gains: Gains,
    hidden_share: float | None,
    head_share: float | None,
    guess: int,
    most: int,
) -> _Drawn:
    def drawn(side: int, share: float | None, fewest: float) -> _Side | None:
        if share is None:
            return None
        candidates = _candidates(saved, gains, side)
        chosen = choose(candidates, Budget(gains.ledger.row(side), share, fewest, gains.seed))
        gains.ledger.enter(side, VARIANCE, chosen.variances, chosen.variances.numel())
        return _Side(chosen, write(candidates, chosen, guess, range(len(chosen.lengths))))

    # A piece costs the same however full, so aim just low enough that few lists spill into another.
    slots = round_up(math.ceil(len(saved.references) * FEWEST_TOKENS), ROWS)
    return _Drawn(
        drawn(HIDDEN.value, hidden_share, 0.0),
        drawn(HEAD.value, head_share, slots - 2 * slots**0.5),
        ListedSums.with_room(job, saved.stats, upstream, saved.found, most),
    )


def _batches(edges: list[int], most: int, pause: int) -> list[Batch]:
    """Runs of lists with at most `most` pieces, one of which ends at `pause`; none if a list has more."""
    batches, first = [], 0
    while first < len(edges) - 1:
        last = bisect_right(edges, edges[first] + most) - 1
        if last <= first:
            return []
        last = min(last, pause) if first < pause else last
        batches.append(Batch(range(first, last), range(edges[first], edges[last])))
        first = last
    return batches
