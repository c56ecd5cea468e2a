"""`speculation_reference.py` in one launch a function, with one program a sequence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.decode import engine
from logitless.kernels.launch import kernel
from logitless.kernels.noise import stream_keys
from logitless.sampling.gumbel_kernels import TILE, noisy

_LENGTHS, _STATUS, _TOKENS = map(tl.constexpr, (engine.LENGTHS, engine.STATUS, engine.TOKENS))
_RUNNING, _STOPPED, _FAILED = map(tl.constexpr, (engine.RUNNING, engine.STOPPED, engine.FAILED))
_LANES = 256  # the largest block of a drafter


@kernel("drafts", "count")
def _draft_noise(
    tokens: tl.tensor,
    seeds: tl.tensor,
    lengths: tl.tensor,
    noise: tl.tensor,
    temperature: tl.tensor,
    drafts: tl.tensor,
    count: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    sequence, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    at, inside = sequence * drafts * count + place, place < drafts * count
    ids = tl.load(tokens + at, inside, 0).to(tl.int32)
    first, second = stream_keys(tl.load(seeds + sequence), tl.load(lengths + sequence) + 1 + place // count)
    tl.store(noise + at, temperature * noisy(0.0, first, second, ids // TILE, ids % TILE, False), inside)


@kernel("batch", "rows", "count")
def _accept(
    state: tl.tensor,
    read: tl.tensor,
    drawn: tl.tensor,
    ok: tl.tensor,
    draft_logits: tl.tensor,
    status_after: tl.tensor,
    ends: tl.tensor,
    outcome: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    sequence, row = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    own, at, inside, drafted = state + sequence, sequence * rows + row, row < rows, row < rows - 1
    length, status = tl.load(own + _LENGTHS * batch), tl.load(own + _STATUS * batch)
    newest, running = tl.load(own + _TOKENS * batch), status == _RUNNING
    tokens = tl.load(drawn + at, inside, 0)
    after = tl.where(length + row + 1 >= tl.load(ends + sequence), _STOPPED, tl.load(status_after + tokens))
    after = tl.where(tl.load(ok + at, inside, 0), after, _FAILED)
    goes_on = (after == _RUNNING) & (tokens == tl.load(read + at + 1, drafted, -1))
    last = tl.min(tl.where(goes_on, LANES, row))
    faulty = tl.zeros([LANES], tl.int1)
    if draft_logits is not None:
        best = tl.load(draft_logits + (sequence * (rows - 1) + row) * count, drafted, 0)
        faulty = running & ~(tl.abs(best) < float("inf"))
    length += tl.where(running, last + 1, 0)
    status = tl.where(running, tl.sum(tl.where(row == last, after, 0)), status)
    newest = tl.where(running, tl.sum(tl.where(row == last, tokens, 0)), newest)
    tl.debug_barrier()  # every thread has read the state
    tl.store(own + _LENGTHS * batch, length)
    tl.store(own + _STATUS * batch, status)
    tl.store(own + _TOKENS * batch, newest)
    outcome += sequence
    tl.store(outcome + _LENGTHS * batch, length)
    tl.store(outcome + _STATUS * batch, status)
    tl.store(outcome + (_TOKENS + row) * batch, tl.where(running & (row < last), tokens, newest), inside)
    tl.store(outcome + (_TOKENS + rows) * batch, tl.max(faulty.to(tl.int64)))


def draft_noise(tokens: Tensor, seeds: Tensor, lengths: Tensor, temperature: float) -> Tensor:
    batch, drafts, count = tokens.shape
    noise = tokens.new_empty(tokens.shape, dtype=torch.float32)
    _draft_noise[batch, triton.cdiv(drafts * count, _LANES)](
        tokens.contiguous(), seeds, lengths, noise, float(temperature), drafts, count, LANES=_LANES
    )
    return noise


def accept(
    state: Tensor,
    read: Tensor,
    drawn: Tensor,
    ok: Tensor,
    draft_logits: Tensor | None,
    status_after: Tensor,
    ends: Tensor,
) -> Tensor:
    batch, rows = read.shape
    outcome = state.new_empty(engine.TOKENS + rows + 1, batch)
    count = 0 if draft_logits is None else draft_logits.shape[2]
    given = (x if x is None else x.contiguous() for x in (read, drawn, ok, draft_logits))
    _accept[(batch,)](state, *given, status_after, ends, outcome, batch, rows, count, LANES=_LANES)
    return outcome
