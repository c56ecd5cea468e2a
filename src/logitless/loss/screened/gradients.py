"""The screened backward pass: draw within a variance budget, sum, and check the result against it."""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.kernels.tiles import ROWS
from logitless.loss.job import LABEL_LOGIT, MISS, Gradients, Job, Upstream
from logitless.loss.screened import lists
from logitless.loss.screened.exact import CAPPED_CENTRE, PIECE_BYTES, Side, listed_sums
from logitless.loss.screened.lists import Candidates

# Relative errors from drawing. Rounding to bfloat16 adds 0.25% in quadrature.
_AIM = 0.0055
_LIMIT = 0.008
# Every block of entries sums over at least this share of the tokens, however faint it is, because
# Adam scales each row's gradient up to full size.
FEWEST_TOKENS = 1 / 16
# Beyond this share of all pairs, the dense engine's regular products win.
_DENSEST = 0.6
_ATTEMPTS = 2


class Saved(NamedTuple):
    """What forward leaves for backward. Vectors follow the padded order of the tokens or entries."""

    stats: Tensor  # in the caller's order
    token_stats: Tensor
    for_hidden: Candidates  # gains: each entry's distance from the mean row, each token's norm in turn
    for_head: Candidates | None
    token_gain: Tensor  # log2 of the squared probability that one unit in the tables stands for
    token_size: Tensor  # squared, in units of `hidden_energy`
    label_size: Tensor  # the label's squared distance from the mean row, in units of `weight_energy`
    loss_error: Tensor  # what the int8 tail may have added to each token's log-sum-exp
    hidden_energy: Tensor
    weight_energy: Tensor
    weight_mean: Tensor
    tokens: Tensor
    entries: Tensor
    seed: Tensor
    room: int
    forced: bool


class _Estimate(NamedTuple):
    """One gradient to draw. Variances and energies are in the units of its candidates' weights."""

    side: Side
    candidates: Candidates
    fewest: int
    energy_unit: Tensor
    expected_energy: Tensor
    inherited_variance: Tensor


def gradients(saved: Saved, job: Job, grad: Tensor) -> Gradients | None:
    """The gradients, or None where drawing cannot hold its error or would be slower than not."""
    head, hidden, needs = job.head, job.tokens.hidden, job.needs
    upstream = job.objective.upstream(saved.stats, job.tokens.labels, grad)
    rate = upstream.nll[saved.tokens].abs()
    size = rate * saved.token_stats[:, MISS]
    if upstream.lse is not None:
        rate += upstream.lse[saved.tokens].abs()
    rate.masked_fill_(saved.tokens < 0, 0)
    largest = rate.max().clamp(min=1e-30)
    rate, size = (rate / largest).square_(), (size / largest).square_()
    unit = largest * head.scale
    if head.softcap is not None:
        size *= (1 - (saved.token_stats[:, LABEL_LOGIT] / head.softcap).square()).square()
    token_gain, inherited = rate.log2() + saved.token_gain, rate * saved.loss_error.square()

    out = Gradients(
        job.per_token(head.dim, hidden.dtype) if needs.hidden else None,
        torch.empty_like(head.weight) if needs.weight else None,
        size.new_empty(head.vocab) if needs.head else None,
    )

    def of_hidden() -> _Estimate:
        share = head.scale * (1 if head.softcap is None else CAPPED_CENTRE)
        true_sums = size.new_zeros(len(hidden)) if upstream.lse is None else upstream.lse * share
        return _Estimate(
            Side(
                True,
                saved.tokens,
                head.weight,
                saved.weight_mean,
                true_sums,
                out.hidden,
                torch.empty_like(true_sums),
            ),
            saved.for_hidden._replace(list_gain=token_gain.view(-1, ROWS).amax(1)),
            0,
            saved.weight_energy.sqrt() * unit,
            (size * saved.label_size).sum() * 0.75,
            inherited.sum(),
        )

    def of_head() -> _Estimate:
        assert saved.for_head is not None and out.bias is not None
        nothing = size.new_zeros(max(head.vocab, head.dim))
        return _Estimate(
            Side(False, saved.entries, hidden, nothing, nothing, out.weight, out.bias),
            saved.for_head._replace(candidate_gain=token_gain + saved.token_size.log2()),
            max(ROWS // 2, int(job.count * FEWEST_TOKENS)),
            saved.hidden_energy.sqrt() * unit,
            (size * saved.token_size).sum() * (0.5 if needs.bias else 1),
            (inherited * saved.token_size).sum(),
        )

    # Built lazily, so that the host prepares the second while the device works on the first.
    pending = (make() for make, wanted in ((of_hidden, needs.hidden), (of_head, needs.head)) if wanted)
    for _ in range(_ATTEMPTS):
        results = []
        for estimate in pending:
            drawn = _draw_and_sum(saved, job, upstream, estimate)
            if drawn is None:
                return None
            variance, energy = drawn
            energy = (energy.sqrt() / estimate.energy_unit).square()
            if needs.bias and not estimate.side.tokens_own:
                bias_energy = (estimate.side.drawn_sums / unit).square().sum() / 2
                energy = torch.minimum(energy, bias_energy) if needs.weight else bias_energy
            results.append((estimate, variance + estimate.inherited_variance <= _LIMIT**2 * energy, energy))
        # Terms that cancel, as duplicate rows' do, leave a smaller gradient than was planned for.
        again = [estimate._replace(expected_energy=energy) for estimate, held, energy in results if not held]
        if not again:
            return out if needs.bias else out._replace(bias=None)
        pending = (estimate for estimate in again)
    return None


def _draw_and_sum(
    saved: Saved, job: Job, upstream: Upstream, estimate: _Estimate
) -> tuple[Tensor, Tensor] | None:
    """Fill one gradient, and return its variance and its squared norm."""
    candidates = estimate.candidates
    cuts = lists.cuts_within(candidates, estimate.expected_energy * _AIM**2, estimate.fewest)
    counts, variances = lists.count_draws(candidates, cuts, saved.seed)
    pieces = (counts + (ROWS - 1)) // ROWS
    first_piece = pieces.cumsum(0, dtype=torch.int32) - pieces
    edges = [0, *accumulate(pieces.tolist())]
    if edges[-1] * ROWS > _DENSEST * candidates.table.numel() and not saved.forced:
        return None
    batches = _batches(edges, (saved.room - edges[-1] * (8 * ROWS + 8)) // PIECE_BYTES)
    if batches is None:
        return None
    drawn = lists.draw(candidates, cuts, saved.seed, first_piece, edges[-1])
    energy = listed_sums(job, saved.stats, upstream, estimate.side, drawn, batches)
    return variances.sum(), energy


def _batches(edges: list[int], most: int) -> list[tuple[range, range]] | None:
    """Runs of lists with at most `most` pieces each, and those pieces; None if one list has more."""
    batches, first = [], 0
    while first < len(edges) - 1:
        last = bisect_right(edges, edges[first] + most) - 1
        if last <= first:
            return None
        batches.append((range(first, last), range(edges[first], edges[last])))
        first = last
    return batches
