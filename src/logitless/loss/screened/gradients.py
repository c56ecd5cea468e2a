"""The screened backward pass: draw within a variance budget, sum, and check the result against it."""

import math
from bisect import bisect_right
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.kernels.launch import fetch
from logitless.kernels.quantize import SIZE
from logitless.kernels.tiles import ROWS, round_up
from logitless.loss.job import Gradients, Job
from logitless.loss.screened.gains import Gains, weigh
from logitless.loss.screened.ledger import HEAD, HIDDEN, Reading
from logitless.loss.screened.lists import LIST_PIECE_BYTES, Budget, Candidates, Draw
from logitless.loss.screened.probe import Probe
from logitless.loss.screened.screen import Screened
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


class Saved(NamedTuple):
    """What forward leaves for backward."""

    stats: Tensor
    found: Probe
    seen: Screened
    per_token: tuple[Tensor, ...]  # as `weigh` takes them
    repair: Tensor
    room: int
    forced: bool


class Declined(NamedTuple):
    stats: Tensor | None  # forward's, if they are accurate enough for the dense engine's backward


def gradients(saved: Saved, job: Job, grad: Any) -> Gradients | Declined:
    """The gradients, unless drawing cannot hold its error or would be slower than not."""
    head, needs, found = job.head, job.needs, saved.found
    upstream = job.objective.upstream(saved.stats, job.tokens.labels, grad)
    gains = weigh(
        job,
        found.tokens,
        saved.stats,
        upstream,
        saved.per_token,
        saved.repair,
        found.entries.shape[0] // ROWS,
    )
    out = Gradients(
        job.per_token(head.dim, head.weight.dtype) if needs.hidden else None,
        torch.empty_like(head.weight) if needs.weight else None,
        saved.stats.new_empty(head.vocab) if needs.bias else None,
    )
    sums = ListedSums(job, saved.stats, upstream, found, gains.ledger.unit, out)

    # For each gradient still to make, the variance to aim for as a share of its expected energy.
    shares = {
        side.value: _AIM[side.value] ** 2
        for side, need in ((HIDDEN, needs.hidden), (HEAD, needs.head))
        if need
    }
    for _ in range(2):
        readings = _attempt(saved, gains, sums, shares)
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
    readings = gains.ledger.read(gains.ledger.table.tolist())
    return Declined(saved.stats if all(readings[side].inherits_within(_LIMIT) for side in shares) else None)


def _attempt(saved: Saved, gains: Gains, sums: ListedSums, shares: dict[int, float]) -> list[Reading] | None:
    """Fill the gradients in `shares` and read the ledger, unless their lists are too long.

    The host waits twice, and both times the device has products to work on meanwhile.
    """
    ledger, first, last = gains.ledger, min(shares), max(shares)
    draws = {side: _draw(sums.job, saved, gains, side, share) for side, share in shares.items()}
    guess = saved.room // 16 // LIST_PIECE_BYTES + 1
    lists = {side: draw.write(min(draw.most_pieces, guess)) for side, draw in draws.items()}
    for side, draw in draws.items():
        ledger.enter_variance(side, draw.variances)
    fetched = {side: fetch(written.edges) for side, written in lists.items()}
    # Once these lists' energy proves the bound, the host may go on while the device sums the others.
    pauses = {side: len(draw.lengths) for side, draw in draws.items()}
    if not sums.job.needs.bias:
        pauses[last] = math.ceil(pauses[last] * _TELLING_SHARE[last])

    most = (saved.room - len(shares) * guess * LIST_PIECE_BYTES) // (PIECE_BYTES + LIST_PIECE_BYTES)
    most = min(most, guess, draws[first].most_pieces)
    sums.reserve(most)
    # The first batch starts before its size is known.
    sums.weigh(first == HIDDEN.value, lists[first], Batch(range(pauses[first]), range(most)))

    edges = {side: wait() for side, wait in fetched.items()}
    pieces = sum(edges[side][-1] for side in shares)
    too_dense = pieces > _DENSEST * sum(draw.most_pieces for draw in draws.values())
    batches = {side: _batches(edges[side], most, pauses[side]) for side in shares}
    if (too_dense and not saved.forced) or not all(batches.values()):
        return None

    early = None
    for side, draw in draws.items():
        for batch in batches[side]:
            if batch.pieces.stop > guess:
                batch = Batch(batch.lists, range(len(batch.pieces)))
                del lists[side]  # freed first
                lists[side] = draw.write(len(batch.pieces), batch.lists)
            if batch is not batches[first][0]:
                sums.weigh(side == HIDDEN.value, lists[side], batch)
            energies = sums.combine(side == HIDDEN.value, lists[side], draw.lengths, batch)
            if batch.lists.stop in (pauses[side], len(draw.lengths)):
                ledger.enter_energy(side, energies, sums.out.bias)
            if (side, batch.lists.stop) == (last, pauses[last]):
                early = fetch(ledger.table)
    assert early is not None
    readings = ledger.read(early())
    return (
        readings
        if all(readings[side].within(_LIMIT) for side in shares)
        else ledger.read(ledger.table.tolist())
    )


def _draw(job: Job, saved: Saved, gains: Gains, side: int, share: float) -> Draw:
    found, seen = saved.found, saved.seen
    if side == HIDDEN.value:
        candidates = Candidates(seen.by_entry, found.entries, seen.entry_facts[SIZE.value], gains.of_tiles)
        fewest = 0.0
    else:
        assert seen.by_token is not None
        candidates = Candidates(seen.by_token, found.tokens, gains.of_tokens, gains.of_blocks)
        # A piece costs the same however full, so aim just low enough that few lists spill into another.
        slots = round_up(math.ceil(job.count * FEWEST_TOKENS), ROWS)
        fewest = slots - 2 * slots**0.5
    return Draw(candidates, Budget(gains.ledger.expected_energy(side), share, fewest, gains.seed))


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
