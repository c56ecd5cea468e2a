"""The dense engine: every logit is computed, a block at a time.

It takes the cheapest route that the workspace allows:

- whole: one block, kept from forward to backward (three products);
- early: blocks of tokens whose gradients are made during forward, for a scalar loss (three);
- recomputed: backward makes the logits again, by vocabulary slice (four, or five in a tight space).

A float32 gradient is its own float32 sum, so float32 always goes by blocks of tokens. Recomputing the
very blocks of the forward pass also repeats their rounding, which at that precision matters.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from logitless.kernels.tiles import round_down
from logitless.loss.blocks import ENTRY_INPUTS, TOKEN_INPUTS, Blocks, LogitGradient
from logitless.loss.job import STAT_COLUMNS, Backward, Gradients, Job, Span, Tokens, Upstream

# With fewer tokens a chunk, moving the head costs more than a fourth product.
_FEWEST_EARLY_TOKENS = 512
_RECOMPUTE_TOKENS = 8192
_TRANSIENT_BYTES = 2**27


def forward(job: Job, blocks: Blocks) -> tuple[Tensor, Backward]:
    head, count, scalar = job.head, job.count, job.objective.scalar
    scratch_bytes, copy_bytes = blocks.statistics_bytes(head), 10 * _width(job)
    token_bytes = max((head.vocab + 256) * blocks.logit_bytes(head) * 65 // 64, scratch_bytes) + copy_bytes
    wide = head.weight.dtype == torch.float32
    chunk, sum_bytes = blocks.chunk_tokens(head), 0 if wide else _sum_bytes(job) * head.vocab
    room = chunk * token_bytes + sum_bytes if job.workspace is None else _usable(job)
    # This does not depend on which gradients are needed, and so neither do per-token results.
    plain_chunk = max(chunk, _TRANSIENT_BYTES // scratch_bytes)
    if job.workspace is not None:
        plain_chunk = min(plain_chunk, room // (scratch_bytes + copy_bytes))

    if any(job.needs):
        # Left to itself, it accepts half as much memory again to avoid summing the head's gradient.
        fits = count * token_bytes <= room * (1.5 if job.workspace is None else 1)
        if fits and (scalar or count <= plain_chunk):
            return _whole(job, blocks)
        chunk = (room - sum_bytes) // token_bytes
        if scalar and (wide or chunk >= _FEWEST_EARLY_TOKENS):
            return _early(job, blocks, _whole_tiles(chunk))
    stats = _statistics(job, blocks, plain_chunk)
    if wide:
        return stats, partial(_repeated, blocks, stats, plain_chunk)
    return stats, partial(_recomputed, blocks, stats, room)


def backward_from(stats: Tensor, job: Job, blocks: Blocks, grad: Any) -> Gradients:
    """The gradients from another engine's statistics. The job must name its workspace."""
    return _recomputed(blocks, stats, _usable(job), job, grad)


def _whole_tiles(tokens: int) -> int:
    return round_down(tokens, 128 if tokens >= 128 else 1)


def _width(job: Job) -> int:
    tokens = job.tokens
    return sum(rows.shape[1] for rows in (tokens.hidden, tokens.features, tokens.teacher) if rows is not None)


def _usable(job: Job) -> int:
    """The workspace, less the per-token vectors and the allocator's rounding."""
    assert job.workspace is not None
    return max(job.workspace // 4, job.workspace * 7 // 8 - 128 * len(job.tokens.labels))


def _sum_bytes(job: Job) -> int:
    """Bytes for each vocabulary entry to sum the head's gradients in float32."""
    weight, up = job.head.weight, job.head.up
    rounded_product = 0 if weight.is_cuda else 2
    width = weight.shape[1] * job.needs.weight + (up.shape[1] if up is not None and job.needs.up else 0)
    return (4 + rounded_product) * width


def _needed(job: Job, names: Any) -> list[str]:
    return [name for name in names if getattr(job.needs, name)]


def _statistics(job: Job, blocks: Blocks, chunk: int) -> Tensor:
    if job.count <= chunk:
        return _spread(job, blocks.statistics(job.head, _active_tokens(job), job.asked))
    stats = job.per_token(STAT_COLUMNS, torch.float32)
    for span in job.spans(_whole_tiles(chunk)):
        stats[span] = blocks.statistics(job.head, job.tokens.take(span), job.asked)
    return stats


def _spread(job: Job, compact: Tensor) -> Tensor:
    """Rows for the active tokens, as rows for all."""
    if job.active is None:
        return compact
    return job.per_token(compact.shape[1], compact.dtype).index_put_((job.active,), compact)


def _active_tokens(job: Job) -> Tokens:
    return job.tokens if job.active is None else job.tokens.take(job.active)


def _whole(job: Job, blocks: Blocks) -> tuple[Tensor, Backward]:
    compact, finish = blocks.statistics_for_backward(job.head, _active_tokens(job), job.asked)
    stats = _spread(job, compact)

    def backward(job: Job, grad: Any) -> Gradients:
        tokens, upstream = _active_tokens(job), job.objective.upstream(stats, job.tokens.labels, grad)
        if job.active is not None:
            upstream = upstream.take(job.active)
        gradient = finish(job.head, tokens, job.asked, compact, upstream)
        out = {}
        for name in _needed(job, ENTRY_INPUTS):
            out[name] = gradient.of_entries(name, tokens)
        for name in _needed(job, TOKEN_INPUTS):
            out[name] = _spread(job, gradient.of_tokens(name, job.head))
        return Gradients(**out)

    return stats, backward


def _token_tables(job: Job) -> dict[str, Tensor]:
    inputs = {name: getattr(job.tokens, name) for name in _needed(job, TOKEN_INPUTS)}
    return {name: job.per_token(rows.shape[1], rows.dtype) for name, rows in inputs.items()}


def _add_block(
    totals: dict[str, Tensor], job: Job, gradient: LogitGradient, tokens: Tokens, span: Span
) -> None:
    """Take in the gradients of a block of tokens that spans the vocabulary."""
    for name in _needed(job, ENTRY_INPUTS):
        totals[name] = gradient.add_for_entries(name, tokens, totals.get(name))
    for name in _needed(job, TOKEN_INPUTS):
        totals[name][span] = gradient.of_tokens(name, job.head)


def _repeated(blocks: Blocks, stats: Tensor, chunk: int, job: Job, grad: Any) -> Gradients:
    totals, upstream = _token_tables(job), job.objective.upstream(stats, job.tokens.labels, grad)
    for span in job.spans(_whole_tiles(chunk)):
        tokens = job.tokens.take(span)
        gradient = blocks.logit_gradient(0, job.head, tokens, job.asked, stats[span], upstream.take(span))
        _add_block(totals, job, gradient, tokens, span)
        del gradient
    return Gradients(**totals)


def _early(job: Job, blocks: Blocks, chunk: int) -> tuple[Tensor, Backward]:
    head, unit = job.head, _stand_in_gradient(job)
    stats, totals = job.per_token(STAT_COLUMNS, torch.float32), _token_tables(job)
    for span in job.spans(chunk):
        tokens = job.tokens.take(span)
        part, finish = blocks.statistics_for_backward(head, tokens, job.asked)
        stats[span] = part
        gradient = finish(head, tokens, job.asked, part, job.objective.upstream(part, tokens.labels, unit))
        _add_block(totals, job, gradient, tokens, span)
        del finish, gradient  # before the next block is allocated

    def backward(job: Job, grad: Tensor) -> Gradients:
        ratio, out = grad / unit, {}
        for name, total in totals.items():
            done = name == "bias" or total.dtype == job.head.weight.dtype
            out[name] = total if done else torch.empty_like(total, dtype=job.head.weight.dtype)
            blocks.rescale(total, ratio, out[name])
        return Gradients(**out)

    return stats, backward


def _stand_in_gradient(job: Job) -> Tensor:
    """The gradient to assume before the real one, with its loss scale, is known."""
    one = torch.ones((), dtype=torch.float32, device=job.device)
    if job.head.weight.dtype != torch.float16:
        return one
    # Centre float16's narrow range: high enough for faint entries, with room for sums above.
    blank = one.new_zeros(len(job.tokens.labels), STAT_COLUMNS)
    largest = job.objective.upstream(blank, job.tokens.labels, one).nll.abs().max() * abs(job.head.scale)
    return torch.exp2(torch.floor(torch.log2(128 / largest.clamp(min=1))))


def _recomputed(blocks: Blocks, stats: Tensor, room: int, job: Job, grad: Any) -> Gradients:
    of_tokens, of_entries = _token_tables(job), {}
    for name in _needed(job, ENTRY_INPUTS):
        of_entries[name] = (
            stats.new_empty(job.head.vocab, 1)
            if name == "bias"
            else torch.empty_like(getattr(job.head, name))
        )
    sweep = partial(_sweep, job, blocks, stats, job.objective.upstream(stats, job.tokens.labels, grad))
    narrowest_block = 256 * blocks.logit_bytes(job.head)
    chunk = _whole_tiles(min(_RECOMPUTE_TOKENS, room // max(12 * _width(job), 3 * narrowest_block)))
    spans, sum_bytes = job.spans(chunk), sum(4 * table.shape[1] for table in of_tokens.values())
    # All gradients come from one sweep if the float32 sums for every token fit.
    spare = room - sum_bytes * job.count
    if of_entries and spare >= room * 3 // 8:
        sweep(spans, chunk, spare, of_tokens, of_entries)
    else:
        if of_entries:
            sweep(spans, chunk, room, {}, of_entries)
        for span in spans if of_tokens else ():
            sweep([span], chunk, room - sum_bytes * chunk, of_tokens, {})
    return Gradients(**of_tokens, **of_entries)


def _sweep(
    job: Job,
    blocks: Blocks,
    stats: Tensor,
    upstream: Upstream,
    spans: list[Span],
    chunk: int,
    room: int,
    of_tokens: dict[str, Tensor],
    of_entries: dict[str, Tensor],
) -> None:
    """Visit the vocabulary in slices for these tokens, and write each row of the gradients once."""
    chunk = min(chunk, job.count)
    gathered = 0 if job.active is None else chunk * _width(job) * job.tokens.hidden.element_size()
    entry_bytes = chunk * blocks.logit_bytes(job.head) + (_sum_bytes(job) if of_entries else 0)
    width = round_down(min(room - gathered, 4 * _TRANSIENT_BYTES) // entry_bytes, 256)
    parts = [(stats[span], upstream.take(span)) for span in spans]
    token_sums: list[dict[str, Tensor]] = [{} for _ in spans]
    for first in range(0, job.head.vocab, width):
        entries = slice(first, first + width)
        head, entry_sums = job.head.entries(entries), dict[str, Tensor]()
        for span, part, sums in zip(spans, parts, token_sums, strict=True):
            tokens = job.tokens.take(span)
            gradient = blocks.logit_gradient(first, head, tokens, job.asked, *part)
            for name in of_entries:
                entry_sums[name] = gradient.add_for_entries(name, tokens, entry_sums.get(name))
            for name in of_tokens:
                sums[name] = gradient.add_for_tokens(name, head, sums.get(name))
            del gradient, tokens
        for name, target in of_entries.items():
            target[entries] = entry_sums.pop(name)
    for span, sums in zip(spans, token_sums, strict=True):
        for name, target in of_tokens.items():
            target[span] = sums.pop(name).to(target.dtype)
