"""`canvas_reference.py` in Triton. The work is tiny, so the point is one launch in place of many."""

import torch
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.noise import keyed_bits
from logitless.kernels.tiles import ceil_div
from logitless.sampling import canvas_reference
from logitless.sampling.options import Options
from logitless.sampling.settings import keys_of, settle

_JUDGED, _BLOCK = tl.constexpr(16), tl.constexpr(256)
_RENOISE_INDEX = tl.constexpr(canvas_reference.RENOISE_INDEX)


@kernel("length")
def _accept(entropy: tl.tensor, accepted: tl.tensor, length: tl.tensor, bound: tl.tensor) -> None:
    """Each position sums the entropies that would sort before its own."""
    blocks = tl.cdiv(length, _JUDGED)
    first = (tl.program_id(0) // blocks).to(tl.int64) * length
    own = tl.program_id(0) % blocks * _JUDGED + tl.arange(0, _JUDGED)
    mine = tl.load(entropy + first + own, own < length)[:, None]
    before = tl.zeros([_JUDGED, _BLOCK], tl.float32)
    for start in range(0, length, _BLOCK):
        other = (start + tl.arange(0, _BLOCK))[None, :]
        theirs = tl.load(entropy + first + other, other < length, 0.0)
        earlier = (theirs < mine) | ((theirs == mine) & (other < own[:, None]))
        before += tl.where(earlier & (theirs > float("-inf")), theirs, 0.0)
    finite = tl.reshape(tl.abs(mine), [_JUDGED]) < float("inf")
    tl.store(accepted + first + own, (tl.sum(before, 1) <= bound) & finite, own < length)


@kernel("rows", "vocab")
def _renoise(
    tokens: tl.tensor,
    accepted: tl.tensor,
    settings: tl.tensor,
    canvas: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
) -> None:
    wanted = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    row = tl.minimum(wanted, rows - 1)
    first, second = keys_of(settings, row)
    index = tl.full([_BLOCK], _RENOISE_INDEX, tl.uint32)
    high, low = keyed_bits(first, second, index), keyed_bits(first, second, index + 1)
    noise = (high.to(tl.int64) << 31 ^ low.to(tl.int64)) % vocab
    tl.store(canvas + row, tl.where(tl.load(accepted + row), tl.load(tokens + row), noise), wanted < rows)


@kernel("length", "steps")
def _should_stop(
    argmax: tl.tensor,
    entropy: tl.tensor,
    history: tl.tensor,
    stop: tl.tensor,
    length: tl.tensor,
    steps: tl.tensor,
    threshold: tl.tensor,
) -> None:
    canvas, area = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64) * length
    total, changes = tl.zeros([_BLOCK], tl.float32), tl.zeros([_BLOCK], tl.int32)
    for start in range(0, length, _BLOCK):
        position = start + tl.arange(0, _BLOCK)
        own, live = canvas * length + position, position < length
        total += tl.load(entropy + own, live, 0.0)
        now = tl.load(argmax + own, live, 0)
        newer = now
        for age in range(steps):
            slot = history + (steps - 1 - age) * area + own
            older = tl.load(slot, live, 0)
            tl.debug_barrier()  # another thread may be the one that overwrites what this one reads
            tl.store(slot, newer, live)
            changes |= (older != now).to(tl.int32)
            newer = older
    tl.store(stop + canvas, (tl.max(changes) == 0) & (tl.sum(total) / length < threshold))


def accept(entropy: Tensor, bound: float) -> Tensor:
    accepted, (canvases, length) = torch.empty_like(entropy, dtype=torch.bool), entropy.shape
    _accept[(canvases * ceil_div(length, _JUDGED.value),)](entropy, accepted, length, bound)
    return accepted


def renoise(tokens: Tensor, accepted: Tensor, vocab: int, options: Options) -> Tensor:
    canvas, rows = torch.empty_like(tokens), len(tokens)
    settings = settle(options, rows, vocab, tokens.device)
    _renoise[(ceil_div(rows, _BLOCK.value),)](tokens, accepted, settings, canvas, rows, vocab)
    return canvas


def should_stop(argmax: Tensor, entropy: Tensor, history: Tensor, threshold: float) -> Tensor:
    canvases, length = entropy.shape
    stop = entropy.new_empty(canvases, dtype=torch.bool)
    _should_stop[(canvases,)](argmax, entropy, history, stop, length, len(history), threshold)
    return stop
