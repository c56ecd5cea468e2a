"""The best candidates and the selector's walk, in three launches.

The best K entries of a row lie in the K chunks with the highest maxima, so only those are searched.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.dflash.choice_reference import Candidates, Drafts
from logitless.dflash.layers import Selector
from logitless.kernels.launch import kernel
from logitless.kernels.tiles import ceil_div, power_of_two

_CHUNK, _CHUNKS_A_PROGRAM = 128, 32
_ABSENT = tl.constexpr(-(2**31))  # below the key of minus infinity
_TAKEN = tl.constexpr(-(2**63))


@triton.jit
def _flipped(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that orders as the float does, either way."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _keys(row: tl.tensor, bias: tl.tensor, ids: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    logits = tl.load(row + ids, ids < vocab).to(tl.float32)
    if bias is not None:
        logits += tl.load(bias + ids, ids < vocab).to(tl.float32)
    logits = tl.where(logits == logits, tl.where(logits == 0, 0.0, logits), float("inf"))
    return tl.where(ids < vocab, _flipped(logits.to(tl.int32, bitcast=True)), _ABSENT)


@triton.jit
def _highest(keys: tl.tensor, ids: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The highest keys in order, and their ids. Ties go to the lowest id."""
    joined = keys.to(tl.int64) << 32 | (0x7FFFFFFF - ids).to(tl.int64)
    found = tl.zeros([COUNT], tl.int64)
    for place in range(COUNT):
        best = tl.max(joined)
        found = tl.where(tl.arange(0, COUNT) == place, best, found)
        joined = tl.where(joined == best, _TAKEN, joined)
    return (found >> 32).to(tl.int32), 0x7FFFFFFF - found.to(tl.int32)


@kernel("chunks")
def _chunk_maxima(
    products: tl.tensor,
    bias: tl.tensor,
    maxima: tl.tensor,
    vocab: tl.tensor,
    stride: tl.tensor,
    chunks: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNKS + tl.arange(0, CHUNKS)
    keys = _keys(products + row * stride, bias, chunk[:, None] * CHUNK + tl.arange(0, CHUNK), vocab)
    tl.store(maxima + row * chunks + chunk, tl.max(keys, 1), chunk < chunks)


@kernel("chunks", "count")
def _best_of_chunks(
    products: tl.tensor,
    bias: tl.tensor,
    maxima: tl.tensor,
    tokens: tl.tensor,
    logits: tl.tensor,
    vocab: tl.tensor,
    stride: tl.tensor,
    chunks: tl.tensor,
    count: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    row, chunk, place = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS), tl.arange(0, COUNT)
    _, leading = _highest(tl.load(maxima + row * chunks + chunk, chunk < chunks, _ABSENT), chunk, COUNT)
    ids = leading[:, None] * CHUNK + tl.arange(0, CHUNK)
    keys, best = _highest(_keys(products + row * stride, bias, ids, vocab), ids, COUNT)
    tl.store(tokens + row * count + place, best.to(tl.int64), place < count)
    tl.store(logits + row * count + place, _flipped(keys).to(tl.float32, bitcast=True), place < count)


@kernel("rows", "count", "anchor_stride")
def _walk(
    tokens: tl.tensor,
    logits: tl.tensor,
    noise: tl.tensor,
    projected: tl.tensor,
    predecessors: tl.tensor,
    successors: tl.tensor,
    anchors: tl.tensor,
    drafts: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    rank: tl.tensor,
    anchor_stride: tl.tensor,
    COUNT: tl.constexpr,
    RANK: tl.constexpr,
) -> None:
    sequence, place, channel = tl.program_id(0).to(tl.int64), tl.arange(0, COUNT), tl.arange(0, RANK)
    listed, inside = place < count, channel < rank
    previous = tl.load(anchors + sequence * anchor_stride).to(tl.int64)
    for step in range(rows):
        row = sequence * rows + step
        at = row * count + place
        candidates = tl.load(tokens + at, listed, 0)
        codes = tl.load(successors + candidates[:, None] * rank + channel, inside[None, :], 0)
        wanted = tl.load(predecessors + previous * rank + channel, inside, 0).to(tl.float32)
        wanted *= tl.load(projected + row * rank + channel, inside, 0).to(tl.float32)
        score = tl.load(logits + at, listed, 0) + tl.sum(codes.to(tl.float32) * wanted, 1)
        tl.store(scores + at, score, listed)
        if noise is not None:
            score += tl.load(noise + at, listed, 0)
        best = tl.argmax(tl.where(listed & (score == score), score, -float("inf")), 0)
        previous = tl.sum(tl.where(place == best, candidates, 0))
        tl.store(drafts + row, previous)


def best_candidates(products: Tensor, bias: Tensor | None, count: int) -> Candidates:
    (rows, vocab), stride = products.shape, products.stride(0)
    chunks, padded = ceil_div(vocab, _CHUNK), power_of_two(count)
    maxima = products.new_empty(rows, chunks, dtype=torch.int32)
    best = Candidates(*(products.new_empty(rows, count, dtype=kind) for kind in (torch.int64, torch.float32)))
    _chunk_maxima[rows, ceil_div(chunks, _CHUNKS_A_PROGRAM)](
        products, bias, maxima, vocab, stride, chunks, CHUNK=_CHUNK, CHUNKS=_CHUNKS_A_PROGRAM
    )
    sizes = {"CHUNK": _CHUNK, "CHUNKS": max(padded, power_of_two(chunks)), "COUNT": padded}
    _best_of_chunks[(rows,)](products, bias, maxima, *best, vocab, stride, chunks, count, **sizes)
    return best


def walk(
    selector: Selector, projected: Tensor, anchors: Tensor, candidates: Candidates, noise: Tensor | None
) -> Drafts:
    (batch, rows, count), rank = candidates.tokens.shape, projected.shape[2]
    drafts = Drafts(candidates.tokens.new_empty(batch, rows), candidates.logits.new_empty(batch, rows, count))
    _walk[(batch,)](
        *(tensor if tensor is None else tensor.contiguous() for tensor in (*candidates, noise, projected)),
        selector.predecessor_codebook,
        selector.successor_codebook,
        anchors,
        *drafts,
        rows,
        count,
        rank,
        anchors.stride(0),
        COUNT=power_of_two(count),
        RANK=power_of_two(rank),
    )
    return drafts
