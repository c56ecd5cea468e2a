"""The screened backward pass: draw within a variance budget, sum, and check the result against it."""

import math
from bisect import bisect_right
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.kernels.quantize import SIZE
from logitless.kernels.tiles import ROWS, round_up
from logitless.loss.job import Gradients, Job
from logitless.loss.screened.exact import PIECE_BYTES, Batch, ListedSums
from logitless.loss.screened.gains import Gains, weigh
from logitless.loss.screened.ledger import HEAD, HIDDEN, Reading
from logitless.loss.screened.lists import LIST_PIECE_BYTES, Budget, Candidates, Draw
from logitless.loss.screened.probe import Probe
from logitless.loss.screened.screen import Screened

# Relative errors from drawing. Rounding to bfloat16 adds 0.25% in quadrature.
_AIM = 0.0065
_LIMIT = 0.0085
# Every block of entries sums over about this share of the tokens at least, however faint it is, because
# Adam scales each row's gradient up to full size.
FEWEST_TOKENS = 1 / 16
# Beyond this share of all pairs, the dense engine's regular products win.
_DENSEST = 0.6
# The share of each side's lists that usually holds enough of its energy to prove the bound.
_TELLING_SHARE = {HIDDEN.value: 0.75, HEAD.value: 0.05}


class Saved(NamedTuple):
    """What forward leaves for backward."""

    stats: Tensor
    found: Probe
    seen: Screened
    references: Tensor
    tail_errors: Tensor
    label_sizes: Tensor
    repair: Tensor
    room: int
    forced: bool


def gradients(saved: Saved, job: Job, grad: Tensor) -> Gradients | None:
    """The gradients, or None where drawing cannot hold its error or would be slower than not."""
    head, needs, found = job.head, job.needs, saved.found
    upstream = job.objective.upstream(saved.stats, job.tokens.labels, grad)
    per_token = (saved.seen.token_facts, saved.references, saved.tail_errors, saved.label_sizes)
    gains = weigh(
        job, found.tokens, saved.stats, upstream, per_token, saved.repair, found.entries.shape[0] // ROWS
    )
    out = Gradients(
        job.per_token(head.dim, head.weight.dtype) if needs.hidden else None,
        torch.empty_like(head.weight) if needs.weight else None,
        saved.stats.new_empty(head.vocab) if needs.bias else None,
    )
    sums = ListedSums(job, saved.stats, upstream, found, gains.ledger.unit, out)

    # For each gradient still to make, the variance to aim for as a share of its expected energy.
    shares = {side.value: _AIM**2 for side, need in ((HIDDEN, needs.hidden), (HEAD, needs.head)) if need}
    for _ in range(2):
        readings = _attempt(saved, gains, sums, shares)
        if readings is None:
            return None
        failed = {side: readings[side] for side in shares if not readings[side].within(_LIMIT)}
        if not failed:
            return out
        # Terms that cancel, as duplicate rows' do, leave a smaller gradient than was planned for.
        if not all(0 < reading.energy < reading.expected_energy for reading in failed.values()):
            return None
        shares = {
            side: _AIM**2 * reading.energy / reading.expected_energy for side, reading in failed.items()
        }
    return None


def _attempt(saved: Saved, gains: Gains, sums: ListedSums, shares: dict[int, float]) -> list[Reading] | None:
    """Fill the gradients in `shares` and read the ledger, unless their lists are too long."""
    ledger, last = gains.ledger, max(shares)
    # Everything is enqueued before the first wait, with a guess at the room that the lists need.
    draws = {side: _draw(saved, gains, side, share) for side, share in shares.items()}
    guess = saved.room // 16 // LIST_PIECE_BYTES + 1
    lists = {side: draw.write(min(draw.most_pieces, guess)) for side, draw in draws.items()}
    for side, draw in draws.items():
        ledger.enter_variance(side, draw.variances)
    edges = {side: written.edges.tolist() for side, written in lists.items()}

    pieces = {side: edges[side][-1] for side in shares}
    if not saved.forced and sum(pieces.values()) > _DENSEST * sum(
        draw.most_pieces for draw in draws.values()
    ):
        return None
    most = (
        saved.room - sum(max(count, guess) for count in pieces.values()) * LIST_PIECE_BYTES
    ) // PIECE_BYTES
    # Once some lists' energy proves the bound, the host may go on while the device sums the others.
    telling = 0 if sums.job.needs.bias else math.ceil(_TELLING_SHARE[last] * (len(edges[last]) - 1))
    batches = {side: _batches(edges[side], most, telling if side == last else 0) for side in shares}
    if not all(batches.values()):
        return None

    sums.reserve(max(len(batch.pieces) for side in shares for batch in batches[side]))
    early = None
    for side, draw in draws.items():
        if pieces[side] > guess:
            lists[side] = draw.write(pieces[side])
        for batch in batches[side]:
            energies = sums.add(side == HIDDEN.value, lists[side], draw.lengths, batch)
            if batch is batches[side][-1] or (side, batch.lists.stop) == (last, telling):
                ledger.enter_energy(side, energies, sums.out.bias)
                early = early or (ledger.read_soon() if side == last else None)
    assert early is not None
    readings = early()
    return readings if all(readings[side].within(_LIMIT) for side in shares) else ledger.read_soon()()


def _draw(saved: Saved, gains: Gains, side: int, share: float) -> Draw:
    found, seen = saved.found, saved.seen
    if side == HIDDEN.value:
        candidates = Candidates(seen.by_entry, found.entries, seen.entry_facts[SIZE.value], gains.of_tiles)
        fewest = 0.0
    else:
        assert seen.by_token is not None
        candidates = Candidates(seen.by_token, found.tokens, gains.of_tokens, gains.of_blocks)
        # A piece costs the same however full, so aim just low enough that few lists spill into another.
        slots = round_up(math.ceil(found.count * FEWEST_TOKENS), ROWS)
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
