"""How much each token weighs in the gradients, once its upstream gradient is known."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.product import ROWS, through_cap
from logitless.kernels.quantize import SIZE
from logitless.loss.job import Job, Upstream
from logitless.loss.screened.ledger import SMALLEST_SIZE, Ledger, open_ledger
from logitless.loss.screened.probe import Probe
from logitless.loss.screened.screen import Screened
from logitless.loss.token_kernels import ENTROPY, LABEL_LOGIT, MISS, STAT_COLUMNS, token_upstream, unpacked

_TILES = tl.constexpr(16)


class Saved(NamedTuple):
    """What forward leaves for backward."""

    stats: Tensor
    found: Probe
    seen: Screened
    references: Tensor
    tail_errors: Tensor
    label_sizes: Tensor
    repair: Tensor


class Gains(NamedTuple):
    """What one unit in the tables of norms is worth."""

    of_tiles: Tensor  # to the hidden gradient, at most, for each tile of tokens
    of_tokens: Tensor  # to the head's gradient
    of_blocks: Tensor  # ones
    seed: Tensor  # a hash of the inputs
    ledger: Ledger


@triton.jit
def _block(
    start: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    stats: tl.tensor,
    of_nll: tl.tensor,
    nll_stride: tl.tensor,
    of_lse: tl.tensor,
    of_entropy: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Some tokens, with the most that a unit of probability adds to their gradient, and its likely size."""
    slot = start + tl.arange(0, _TILES * ROWS)
    token = tl.load(tokens + slot, slot < slots, -1)
    t, live = tl.maximum(token, 0).to(tl.int64), token >= 0
    lse, rate, tilt, at_label = token_upstream(t, stats, of_nll, nll_stride, of_lse, of_entropy)
    signal, steepest = tl.abs(at_label), tl.abs(rate)
    if of_entropy is not None:
        row = stats + t * STAT_COLUMNS
        # The entries that are drawn rather than certain lie about 12 nats below all but the label together.
        surprise = 12 - tl.log(tl.maximum(tl.load(row + MISS), 1e-15))
        steepest = tl.maximum(steepest, tl.abs(rate + tilt * surprise))
        signal = tl.maximum(signal, tl.abs(tilt) * tl.minimum(tl.load(row + ENTROPY), 1.0) * 0.5)
    signal = tl.where(live, signal, 0.0)
    return slot, t, live, tl.where(live, lse, 0.0), tl.maximum(tl.where(live, steepest, 0.0), signal), signal


@kernel("nll_stride", "blocks")
def _weigh(
    tokens: tl.tensor,
    slots: tl.tensor,
    stats: tl.tensor,
    of_nll: tl.tensor,
    nll_stride: tl.tensor,
    of_lse: tl.tensor,
    of_entropy: tl.tensor,
    token_facts: tl.tensor,
    references: tl.tensor,
    tail_errors: tl.tensor,
    label_sizes: tl.tensor,
    repair: tl.tensor,
    smallest_size: tl.tensor,
    softcap: tl.tensor,
    blocks: tl.tensor,
    of_tiles: tl.tensor,
    of_tokens: tl.tensor,
    of_blocks: tl.tensor,
    seed: tl.tensor,
    ledger: tl.tensor,
) -> None:
    unit, squared_size, count, hashed = 1e-30, 0.0, 0, 0
    for start in range(0, slots, _TILES * ROWS):
        slot, _t, live, lse, rate, _signal = _block(
            start, tokens, slots, stats, of_nll, nll_stride, of_lse, of_entropy
        )
        size = tl.load(token_facts + slots * SIZE + slot, live, 0.0)
        unit = tl.maximum(unit, tl.max(rate))
        squared_size += tl.sum(size * size)
        count += tl.sum(live.to(tl.int32))
        hashed ^= tl.xor_sum(lse.to(tl.int32, bitcast=True) + tl.where(live, slot, 0))
    squared_size /= count

    hidden_energy, hidden_variance, head_energy, head_variance = 0.0, 0.0, 0.0, 0.0
    for start in range(0, slots, _TILES * ROWS):
        slot, t, live, lse, rate, signal = _block(
            start, tokens, slots, stats, of_nll, nll_stride, of_lse, of_entropy
        )
        # A reference so low that this underflows has overflowed the tables, which then draw everything.
        gain = rate / unit * tl.maximum(tl.exp(tl.load(references + slot, live, 0.0) - lse), 1e-18)
        size = tl.maximum(
            tl.load(token_facts + slots * SIZE + slot, live, 0.0), tl.sqrt(squared_size) * smallest_size
        )
        tile = start // ROWS + tl.arange(0, _TILES)
        tl.store(of_tiles + tile, tl.max(tl.reshape(gain, (_TILES, ROWS)), 1), tile * ROWS < slots)
        tl.store(of_tokens + slot, gain * size, slot < slots)

        signal = through_cap(signal / unit, tl.load(stats + t * STAT_COLUMNS + LABEL_LOGIT), softcap)
        error, label_size = (
            gain * tl.load(tail_errors + slot, live, 0.0),
            tl.load(label_sizes + slot, live, 0.0),
        )
        signal, error, size, label_size = signal * signal, error * error, size * size, label_size * label_size
        hidden_energy += tl.sum(signal * label_size)
        hidden_variance += tl.sum(error * label_size)
        head_energy += tl.sum(signal * size)
        head_variance += tl.sum(error * size)

    for start in range(0, blocks, _TILES * ROWS):
        block = start + tl.arange(0, _TILES * ROWS)
        tl.store(of_blocks + block, 1.0, block < blocks)
    tl.store(seed, hashed)
    # On real heads the other entries take back up to half of the label's share of the hidden gradient.
    # Under a cap, sizes also include some of the mean row.
    hidden_energy *= 0.55 if softcap is None else 0.45
    head_energy *= 1 - smallest_size * smallest_size
    repaired = tl.load(repair + 1) > tl.load(repair)
    open_ledger(
        ledger, hidden_energy, hidden_variance, head_energy, head_variance, unit, squared_size, repaired
    )


def weigh(job: Job, saved: Saved, upstream: Upstream) -> Gains:
    stats, found, seen, *per_token = saved
    slots, blocks, empty = saved.references.shape[0], found.entries.shape[0] // ROWS.value, stats.new_empty
    gains = Gains(
        empty(slots // ROWS.value), empty(slots), empty(blocks), found.tokens.new_empty(1), Ledger.like(stats)
    )
    _weigh[(1,)](
        *(found.tokens, slots, stats, *unpacked(upstream), seen.token_facts, *per_token),
        *(SMALLEST_SIZE * job.needs.bias, job.head.softcap, blocks, *gains[:-1], gains.ledger.table),
        num_warps=16,
    )
    return gains
