"""Checking the screen against the probe's exact tokens, and against a bound on its noise."""

import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.product import ROWS
from logitless.kernels.quantize import ENERGY, STEP
from logitless.kernels.softmax import NOTHING, log_sum_exp, softplus
from logitless.loss.job import Job
from logitless.loss.screened import probe
from logitless.loss.screened.first_pass import STRATA
from logitless.loss.screened.probe import PROBED, Probe
from logitless.loss.screened.tail import WORST_ENTRY, WORST_TOKEN, logit_noise
from logitless.loss.token_kernels import Partials

# The standard deviation of an int8 logit, for the worst pair, past which a large one could be missed.
_NOISIEST = tl.constexpr(1.0)


@kernel("row_stride", "tiles", "capacity", "first_cold", "all_pieces")
def _audit(
    report: tl.tensor,
    partial_lse: tl.tensor,
    partial_top: tl.tensor,
    row_stride: tl.tensor,
    extremes: tl.tensor,
    scale: tl.tensor,
    edges: tl.tensor,
    tiles: tl.tensor,
    capacity: tl.tensor,
    first_cold: tl.tensor,
    all_pieces: tl.tensor,
    repair: tl.tensor,
) -> None:
    probed, parts = report + tl.arange(0, PROBED), STRATA + tl.arange(0, 64)[None, :]
    t = tl.load(probed + probe.ROW * PROBED).to(tl.int64)
    label_logit = tl.load(probed + probe.LABEL_LOGIT * PROBED).to(tl.float32)
    nll = tl.load(probed + probe.NLL * PROBED).to(tl.float32)
    at, inside = t[:, None] * row_stride + parts, parts < row_stride
    odds = log_sum_exp(tl.load(partial_lse + at, inside, NOTHING), NOTHING) - label_logit
    error = softplus(odds) - nll
    # Allow half of what rounding the label's logit to bfloat16 does to stock's loss and, where the
    # log-sum-exp is a result too, of what rounding the top logit does to that.
    rounded = tl.abs(label_logit) * tl.load(probed + probe.MISS * PROBED).to(tl.float32)
    if partial_top is not None:
        top = tl.max(tl.load(partial_top + at, inside, NOTHING), 1)
        rounded = tl.minimum(rounded, tl.abs(top) * tl.exp(top - label_logit - nll))
    allowed = rounded * 2.0**-11 + nll * 2.0**-23
    worst_token, worst_entry = extremes + WORST_TOKEN, extremes + WORST_ENTRY
    sound = tl.sum(error * error) <= tl.sum(allowed * allowed)
    sound &= (
        logit_noise(tl.load(worst_token + STEP), tl.load(worst_token + ENERGY), worst_entry, scale)
        < _NOISIEST
    )
    sound &= tl.load(edges + tiles) <= capacity
    tl.store(repair, first_cold)
    tl.store(repair + 1, tl.where(sound, first_cold, all_pieces))


def audit(
    job: Job, found: Probe, extremes: Tensor, partials: Partials, edges: Tensor, capacity: int
) -> Tensor:
    """The edges of the pieces of `found.entries` to compute exactly after all: none, or all cold ones."""
    repair = edges.new_empty(2)
    _audit[(1,)](
        *(found.report, partials.lse, partials.top, partials.lse.stride(0), extremes),
        *(job.head.scale, edges, edges.shape[0] - 1, capacity),
        *(found.hot // ROWS.value, found.entries.shape[0] // ROWS.value, repair),
    )
    return repair
