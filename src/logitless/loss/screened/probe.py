"""A first look: which tokens count, and the exact logits of sixteen of them.

Those tell whether the screen will pay, order the vocabulary, and later audit the screen's result.
"""

import math
import statistics
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.product import ROWS, tile_product, to_logits
from logitless.kernels.replay import replayed
from logitless.kernels.softmax import NOTHING, log_sum_exp, softplus
from logitless.kernels.tiles import ceil_div, round_up, tiles_for
from logitless.loss.job import Job

ENTRY_PADDING = 256
_PADDING = tl.constexpr(ENTRY_PADDING)
PROBED = tl.constexpr(16)
# The report is a float64 table `[_FIELDS, PROBED]`.
ROW, NLL, LABEL_LOGIT, MISS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
_FAINT_MASS, _WIDTH, _COUNTS = tl.constexpr(4), tl.constexpr(5), tl.constexpr(6)
_FIELDS = 7
_FAINT = tl.constexpr(2.0**-12)
_SAMPLED = tl.constexpr(512)
_CHANNELS = tl.constexpr(32)
# int8 logits err by about 1.3% of their spread, which past this would be noticeable.
_WIDEST_LOGITS = 16.0


class Look(NamedTuple):
    tokens: Tensor
    report: Tensor
    keys: Tensor  # to sort the padded vocabulary by


class Probe(NamedTuple):
    tokens: Tensor  # those that are not ignored, padded at the end
    entries: Tensor  # the vocabulary, likeliest first, padded at the front
    positions: Tensor  # the inverse: where in `entries` each id is
    hot: int  # so many of the first entries, padding included, are exact for every token
    frames: Tensor  # [4, dim]: the mean hidden state, the mean row, the rows' gain and its inverse
    report: Tensor


class Verdict(NamedTuple):
    counted: int  # the tokens that are not ignored
    labels_known: bool
    miss: float  # the root mean square of one minus the label's probability
    density: float  # the share of the vocabulary that a tile of tokens will need; NaN if hopeless


@kernel("total", "vocab", "ignore_index")
def _list_tokens(
    labels: tl.tensor,
    total: tl.tensor,
    vocab: tl.tensor,
    ignore_index: tl.tensor,
    tokens: tl.tensor,
    report: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    count, unknown = 0, 0
    for start in range(0, total, BLOCK):
        t = start + tl.arange(0, BLOCK)
        label = tl.load(labels + t, t < total, 0)
        counted = (t < total) & (label != ignore_index)
        tl.store(tokens + count + tl.cumsum(counted.to(tl.int32)) - 1, t, counted)
        count += tl.sum(counted.to(tl.int32))
        unknown += tl.sum((counted & ((label < 0) | (label >= vocab))).to(tl.int32))
    for start in range(count, total + ROWS, BLOCK):
        tl.store(tokens + start + tl.arange(0, BLOCK), -1, start + tl.arange(0, BLOCK) < total + ROWS)
    tl.store(report + _COUNTS * PROBED, count)
    tl.store(report + _COUNTS * PROBED + 1, unknown)


@triton.jit
def _spaced(count: tl.tensor, PICKS: tl.constexpr) -> tl.tensor:
    """Evenly spread positions, nudged so that they do not lock on to one place in every sequence."""
    i = tl.arange(0, PICKS).to(tl.int64)
    return (i * count // PICKS + i * 37 + 11) % tl.maximum(count, 1)


@triton.jit
def _sampled_tokens(tokens: tl.tensor, report: tl.tensor, PICKS: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.load(tokens + _spaced(tl.load(report + _COUNTS * PROBED).to(tl.int32), PICKS)), 0)


@kernel("vocab")
def _probe_logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    report: tl.tensor,
    logits: tl.tensor,
    keys: tl.tensor,
    vocab: tl.tensor,
    padded: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
) -> None:
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    v = slot - (padded - vocab)
    t = _sampled_tokens(tokens, report, PROBED)
    products = tile_product(weight, tl.maximum(v, 0), hidden, t, dim, PROBED, 64)
    tile = to_logits(tl.trans(products), tl.maximum(v, 0), bias, scale, softcap)
    tl.store(logits + tl.arange(0, PROBED)[:, None] * padded + slot[None, :], tl.where(v >= 0, tile, NOTHING))
    # Sixteen bits sort faster. The padding comes first, and the top bit is left for `_assess`.
    rank = tl.minimum(tl.maximum(16384 - tl.sum(tile, 0) * (32 / PROBED), 1.0), 32767.0)
    tl.store(keys + slot, tl.where(v >= 0, rank.to(tl.int32), -32768).to(tl.int16))


@kernel("vocab")
def _assess(
    logits: tl.tensor,
    labels: tl.tensor,
    tokens: tl.tensor,
    report: tl.tensor,
    keys: tl.tensor,
    vocab: tl.tensor,
    padded: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, k, padding = tl.program_id(0), tl.arange(0, BLOCK), padded - vocab
    # Entries that are some token's label go to the front. Programs that meet one write the same key.
    count = tl.load(report + _COUNTS * PROBED).to(tl.int32)
    for start in range(index * BLOCK, count, PROBED * BLOCK):
        label = tl.load(labels + tl.load(tokens + start + k, start + k < count, 0))
        key, known = keys + padding + label, (start + k < count) & (label >= 0) & (label < vocab)
        tl.store(key, (tl.load(key, known, 0).to(tl.int32) | -32768).to(tl.int16), known)

    t = tl.sum(tl.where(tl.arange(0, PROBED) == index, _sampled_tokens(tokens, report, PROBED), 0))
    at_label = padding + tl.minimum(tl.maximum(tl.load(labels + t), 0), vocab - 1).to(tl.int32)
    row = logits + index * padded
    label_logit = tl.load(row + at_label)
    rest = tl.full((), NOTHING, tl.float32)
    for start in range(0, padded, BLOCK):
        rest = log_sum_exp(
            tl.load(row + start + k, (start + k < padded) & (start + k != at_label), NOTHING), rest
        )
    odds = rest - label_logit
    nll = softplus(odds)
    faint = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, padded, BLOCK):
        faint += tl.minimum(tl.exp(tl.load(row + start + k, start + k < padded, NOTHING) - rest), _FAINT)

    some = tl.load(row + padding + _spaced(vocab, _SAMPLED))
    some = tl.where(some > rest - 1e3, some, rest)  # masked entries say nothing about the spread
    some -= tl.sum(some) / _SAMPLED
    tl.store(report + ROW * PROBED + index, t)
    tl.store(report + NLL * PROBED + index, nll)
    tl.store(report + LABEL_LOGIT * PROBED + index, label_logit)
    tl.store(report + MISS * PROBED + index, tl.exp(odds - nll))
    tl.store(report + _FAINT_MASS * PROBED + index, tl.sum(faint))
    tl.store(report + _WIDTH * PROBED + index, tl.sqrt(tl.sum(some * some) / _SAMPLED))


@kernel("padded", "vocab", "count")
def _arrange(
    order: tl.tensor,
    padded: tl.tensor,
    vocab: tl.tensor,
    entries: tl.tensor,
    positions: tl.tensor,
    wanted: tl.tensor,
    count: tl.tensor,
    picked: tl.tensor,
) -> None:
    i, padding = tl.program_id(0) * _PADDING + tl.arange(0, _PADDING), padded - vocab
    entry = tl.load(order + i, i < padded, -1).to(tl.int32) - padding
    tl.store(entries + i, entry, i < padded)
    tl.store(positions + entry, i, entry >= 0)
    tl.store(picked + i, tl.load(order + tl.load(wanted + i, i < count, 0)).to(tl.int32) - padding, i < count)


@triton.jit
def _moments(matrix: tl.tensor, rows: tl.tensor, k: tl.tensor, dim: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    x = tl.load(matrix + rows.to(tl.int64)[:, None] * dim + k[None, :], (k < dim)[None, :], 0.0).to(
        tl.float32
    )
    mean = tl.sum(x, 0) / _SAMPLED
    x -= mean[None, :]
    std = tl.sqrt(tl.sum(x * x, 0) / _SAMPLED)
    # A channel that is constant in the sample may not be so everywhere.
    return mean, std + tl.sum(std) * (0.02 / _CHANNELS) + 1e-12


@kernel("hot", "padded")
def _frames(
    hidden: tl.tensor,
    weight: tl.tensor,
    tokens: tl.tensor,
    entries: tl.tensor,
    report: tl.tensor,
    frames: tl.tensor,
    hot: tl.tensor,
    padded: tl.tensor,
    dim: tl.tensor,
) -> None:
    k = tl.program_id(0) * _CHANNELS + tl.arange(0, _CHANNELS)
    hidden_mean, hidden_std = _moments(hidden, _sampled_tokens(tokens, report, _SAMPLED), k, dim)
    # Centring on the tail's likely rows keeps a token's rounding error from shifting its whole tail.
    growth = tl.log2(padded.to(tl.float32) / hot) / _SAMPLED
    positions = (hot * tl.exp2(tl.arange(0, _SAMPLED) * growth)).to(tl.int32)
    rows = tl.maximum(tl.load(entries + tl.minimum(positions, padded - 1)), 0)
    weight_mean, weight_std = _moments(weight, rows, k, dim)
    # Equal spreads in each channel share the rounding error evenly between the operands.
    gain = tl.sqrt(hidden_std / weight_std)
    tl.store(frames + k, hidden_mean, k < dim)
    tl.store(frames + dim + k, weight_mean, k < dim)
    tl.store(frames + 2 * dim + k, gain, k < dim)
    tl.store(frames + 3 * dim + k, 1 / gain, k < dim)


@replayed
def look(_: None, job: Job) -> Look:
    (weight, bias, scale, softcap), (hidden, labels, ignore_index) = job.head[:4], job.tokens[:3]
    (vocab, dim), total, device = weight.shape, labels.shape[0], job.device
    padded, block = round_up(vocab, ENTRY_PADDING), min(tiles_for(device).row_elements, 8192)
    tokens = torch.empty(total + ROWS.value, dtype=torch.int32, device=device)
    report = torch.empty(_FIELDS, PROBED.value, dtype=torch.float64, device=device)
    _list_tokens[(1,)](labels, total, vocab, ignore_index, tokens, report, BLOCK=block // 2, num_warps=16)
    logits = torch.empty(PROBED.value, padded, dtype=torch.float32, device=device)
    keys = torch.empty(padded, dtype=torch.int16, device=device)
    _probe_logits[(padded // ROWS.value,)](
        hidden, weight, bias, tokens, report, logits, keys, vocab, padded, dim, scale, softcap, num_stages=4
    )
    _assess[(PROBED.value,)](logits, labels, tokens, report, keys, vocab, padded, BLOCK=block, num_warps=16)
    return Look(tokens, report, keys)


def hot_entries(vocab: int) -> int:
    return min(3072, round_up(vocab // 16 + ENTRY_PADDING, ENTRY_PADDING))


def arrange(job: Job, first_look: Look, order: Tensor, wanted: Tensor) -> tuple[Probe, Tensor]:
    """The probe, and the entries at the `wanted` positions. `order` sorts the look's keys."""
    (tokens, report, _), hidden, weight, device = first_look, job.tokens.hidden, job.head.weight, job.device
    (vocab, dim), padded, count = weight.shape, order.shape[0], wanted.shape[0]
    entries, positions, picked = (tokens.new_empty(size) for size in (padded, vocab, count))
    _arrange[(max(padded, count) // ENTRY_PADDING,)](
        order, padded, vocab, entries, positions, wanted, count, picked
    )
    hot = hot_entries(vocab)
    frames = torch.empty(4, dim, dtype=torch.float32, device=device)
    _frames[(ceil_div(dim, _CHANNELS.value),)](
        hidden, weight, tokens, entries, report, frames, hot, padded, dim, num_warps=8
    )
    return Probe(tokens, entries, positions, hot, frames, report), picked


def verdict(fields: list[list[float]], vocab: int) -> Verdict:
    """From a copy of the report."""
    count, unknown = map(int, fields[_COUNTS.value][:2])
    misses, miss = fields[MISS.value], math.hypot(*fields[MISS.value]) / PROBED.value**0.5
    faint = math.hypot(*(m * mass for m, mass in zip(misses, fields[_FAINT_MASS.value], strict=True)))
    faint /= PROBED.value**0.5 * max(miss, 1e-30)
    # The entries that a tile draws grow with its tokens' faint mass. This curve is fitted to real heads,
    # whose neighbouring tokens share most of theirs; those of a head no better than chance do not.
    density = (75e3 * faint**1.6 + 1e6 * faint**6) / vocab
    if statistics.median(fields[NLL.value]) > math.log(vocab):
        density += 1
    if not statistics.median(fields[_WIDTH.value]) < _WIDEST_LOGITS:
        density = math.nan
    return Verdict(count, not unknown, miss, density)
