"""The dense engine: every logit is computed, a block at a time.

It takes the cheapest route that the workspace allows:

- whole: one block, kept from forward to backward (three products);
- early: blocks of tokens whose gradients are made during forward, for a scalar loss (three);
- recomputed: backward makes the logits again, by vocabulary slice (four, or five in a tight space).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from logitless.head import Head, product32
from logitless.kernels.tiles import round_down
from logitless.loss.job import STAT_COLUMNS, Backward, Gradients, Job, Needs, Span, Tokens, Upstream

# With fewer tokens a chunk, moving the head costs more than a fourth product.
_FEWEST_EARLY_TOKENS = 512
_RECOMPUTE_TOKENS = 8192
_TRANSIENT_BYTES = 2**27


class LogitGradient(NamedTuple):
    """The gradient with respect to a block of `hidden @ weight.T + bias`: `factors[:, None] * block`."""

    block: Tensor
    factors: Tensor | None
    scaled_hidden: Tensor | None  # `factors[:, None] * hidden`

    def of_hidden(self, head: Head, out: Tensor) -> Tensor:
        if self.factors is None:
            return torch.mm(self.block, head.weight, out=out)
        return torch.mul(product32(self.block, head.weight), self.factors, out=out)

    def of_bias(self) -> Tensor:
        factors = self.block.new_ones(len(self.block), 1) if self.factors is None else self.factors
        return product32(factors.T.to(self.block.dtype), self.block)[0]


Finish = Callable[[Head, Tokens, Tensor | None, Tensor, Upstream], LogitGradient]


class Blocks(Protocol):
    """The work on one block. The modules `portable` and `dense_kernels` provide it."""

    NAME: str

    def logit_bytes(self, head: Head) -> int:
        """Working memory for each logit of a block that is differentiated."""

    def statistics_bytes(self, head: Head) -> int:
        """Working memory for each token in `statistics`."""

    def chunk_tokens(self, head: Head) -> int:
        """Tokens a block beyond which nothing gets faster."""

    def statistics(self, head: Head, tokens: Tokens, entry_weights: Tensor | None) -> Tensor: ...

    def statistics_for_backward(
        self, head: Head, tokens: Tokens, entry_weights: Tensor | None
    ) -> tuple[Tensor, Finish]:
        """The statistics, and a function that makes the gradient from the same logits, once."""

    def logit_gradient(
        self,
        head: Head,
        first: int,
        tokens: Tokens,
        entry_weights: Tensor | None,
        stats: Tensor,
        upstream: Upstream,
    ) -> LogitGradient:
        """The gradient for a slice of the head that starts at entry `first`. It has no `factors`."""

    def rescale(self, source: Tensor, ratio: Tensor, target: Tensor) -> None:
        """`target = source * ratio`, rounded once. They may be the same tensor."""


def forward(job: Job, blocks: Blocks) -> tuple[Tensor, Backward]:
    head = job.head
    token_bytes = (head.vocab + 256) * blocks.logit_bytes(head) + blocks.statistics_bytes(head) // 16
    token_bytes += 10 * head.dim
    sum_bytes = _sum_bytes(job) * head.vocab
    natural = blocks.chunk_tokens(head) * token_bytes + sum_bytes
    room = natural if job.workspace is None else _usable(job)
    if any(job.needs):
        # Left to itself, it accepts a little more memory to avoid summing the head's gradient.
        if job.count * token_bytes <= room * (1.125 if job.workspace is None else 1):
            return _whole(job, blocks)
        chunk = (room - sum_bytes) // token_bytes
        if job.objective.scalar and chunk >= _FEWEST_EARLY_TOKENS:
            return _early(job, blocks, round_down(chunk, 128))
    stats = _statistics(job, blocks, room)
    return stats, partial(_recomputed, blocks, stats, room)


def _usable(job: Job) -> int:
    """The workspace, less the per-token vectors and the allocator's rounding."""
    assert job.workspace is not None
    return max(job.workspace // 4, job.workspace * 7 // 8 - 96 * len(job.tokens.labels))


def _sum_bytes(job: Job) -> int:
    """Bytes for each vocabulary entry to sum the head's gradient in float32."""
    weight = job.head.weight
    rounded_product = 0 if weight.is_cuda or weight.dtype == torch.float32 else 2
    return (4 + rounded_product) * job.head.dim * job.needs.weight


def _statistics(job: Job, blocks: Blocks, room: int) -> Tensor:
    token_bytes = blocks.statistics_bytes(job.head) + 4 * job.head.dim
    chunk = min(room // token_bytes, max(blocks.chunk_tokens(job.head), _TRANSIENT_BYTES // token_bytes))
    if job.active is None and job.count <= chunk:
        return blocks.statistics(job.head, job.tokens, job.entry_weights)
    stats = job.per_token(STAT_COLUMNS, torch.float32)
    for span in job.spans(round_down(chunk, 128 if chunk >= 128 else 1)):
        stats[span] = blocks.statistics(job.head, job.tokens.take(span), job.entry_weights)
    return stats


def _spread(job: Job, compact: Tensor) -> Tensor:
    """Rows for the active tokens, as rows for all."""
    if job.active is None:
        return compact
    return job.per_token(compact.shape[1], compact.dtype).index_put_((job.active,), compact)


def _active_tokens(job: Job) -> Tokens:
    return job.tokens if job.active is None else job.tokens.take(job.active)


def _whole(job: Job, blocks: Blocks) -> tuple[Tensor, Backward]:
    stats, finish = blocks.statistics_for_backward(job.head, _active_tokens(job), job.entry_weights)

    def backward(job: Job, grad: Tensor) -> Gradients:
        head, tokens = job.head, _active_tokens(job)
        if job.active is not None and grad.ndim:
            grad = grad[job.active]
        upstream = job.objective.upstream(stats, tokens.labels, grad)
        gradient = finish(head, tokens, job.entry_weights, stats, upstream)
        of_hidden = of_weight = of_bias = None
        if job.needs.weight:
            assert gradient.scaled_hidden is not None
            of_weight = torch.mm(gradient.block.T, gradient.scaled_hidden)
        if job.needs.hidden:
            of_hidden = _spread(job, gradient.of_hidden(head, tokens.hidden.new_empty(tokens.hidden.shape)))
        if job.needs.bias:
            of_bias = gradient.of_bias()
        return Gradients(of_hidden, of_weight, of_bias)

    return _spread(job, stats), backward


class _HeadSums:
    """The head's gradients over several blocks of tokens, summed in float32."""

    def __init__(self, needs: Needs) -> None:
        self.needs = needs
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None

    def add(self, gradient: LogitGradient) -> None:
        if self.needs.weight:
            assert gradient.scaled_hidden is not None
            self.weight = product32(gradient.block.T, gradient.scaled_hidden, add_to=self.weight)
        if self.needs.bias:
            self.bias = gradient.of_bias() if self.bias is None else self.bias.add_(gradient.of_bias())


def _early(job: Job, blocks: Blocks, chunk: int) -> tuple[Tensor, Backward]:
    head, dtype = job.head, job.head.weight.dtype
    stats = job.per_token(STAT_COLUMNS, torch.float32)
    of_hidden = job.per_token(head.dim, dtype) if job.needs.hidden else None
    sums = _HeadSums(job.needs)
    unit = _stand_in_gradient(job)
    for span in job.spans(chunk):
        tokens = job.tokens.take(span)
        part, finish = blocks.statistics_for_backward(head, tokens, job.entry_weights)
        stats[span] = part
        upstream = job.objective.upstream(part, tokens.labels, unit)
        gradient = finish(head, tokens, job.entry_weights, part, upstream)
        sums.add(gradient)
        if of_hidden is not None:
            of_hidden[span] = gradient.of_hidden(head, tokens.hidden.new_empty(tokens.hidden.shape))
        del finish, gradient  # before the next block is allocated

    def backward(job: Job, grad: Tensor) -> Gradients:
        ratio = grad / unit

        def rescaled(total: Tensor | None, dtype: torch.dtype) -> Tensor | None:
            if total is None:
                return None
            out = total if total.dtype == dtype else torch.empty_like(total, dtype=dtype)
            blocks.rescale(total, ratio, out)
            return out

        return Gradients(
            rescaled(of_hidden, dtype), rescaled(sums.weight, dtype), rescaled(sums.bias, torch.float32)
        )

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


def _recomputed(blocks: Blocks, stats: Tensor, room: int, job: Job, grad: Tensor) -> Gradients:
    head, needs, dtype = job.head, job.needs, job.head.weight.dtype
    upstream = job.objective.upstream(stats, job.tokens.labels, grad)
    out = Gradients(
        job.per_token(head.dim, dtype) if needs.hidden else None,
        head.weight.new_empty(head.weight.shape) if needs.weight else None,
        stats.new_empty(head.vocab) if needs.bias else None,
    )
    sweep = partial(_sweep, job, blocks, stats, upstream)
    chunk = round_down(min(_RECOMPUTE_TOKENS, room // (32 * head.dim)), 128)
    spans = job.spans(chunk)
    # Both gradients come from one sweep if the float32 sum for every token's fits.
    spare = room - 4 * head.dim * job.count * needs.hidden
    if needs.head and spare >= room * 3 // 8:
        sweep(spans, chunk, spare, out)
        return out
    if needs.head:
        sweep(spans, chunk, room, out._replace(hidden=None))
    for span in spans:
        sweep([span], chunk, room - 4 * head.dim * chunk, Gradients(out.hidden, None, None))
    return out


def _sweep(
    job: Job,
    blocks: Blocks,
    stats: Tensor,
    upstream: Upstream,
    spans: list[Span],
    chunk: int,
    room: int,
    out: Gradients,
) -> None:
    """Visit the vocabulary in slices for these tokens, and write each of `out` once."""
    needs = Needs(*(tensor is not None for tensor in out))
    chunk = min(chunk, job.count)
    entry_bytes = chunk * blocks.logit_bytes(job.head) + _sum_bytes(job) * needs.weight
    width = round_down(min(room - 4 * job.head.dim * chunk, 4 * _TRANSIENT_BYTES) // entry_bytes, 256)
    parts = [(stats[span], upstream.take(span)) for span in spans]
    hidden_sums: list[Tensor | None] = [None] * len(spans)
    for first in range(0, job.head.vocab, width):
        entries = slice(first, first + width)
        head, sums = job.head.entries(entries), _HeadSums(needs)
        entry_weights = None if job.entry_weights is None else job.entry_weights[entries]
        for index, span in enumerate(spans):
            gradient = blocks.logit_gradient(head, first, job.tokens.take(span), entry_weights, *parts[index])
            sums.add(gradient)
            if needs.hidden:
                hidden_sums[index] = product32(gradient.block, head.weight, add_to=hidden_sums[index])
            del gradient
        for target, total in ((out.weight, sums.weight), (out.bias, sums.bias)):
            if target is not None and total is not None:
                target[entries] = total
        del sums, total
    for span, total in zip(spans, hidden_sums, strict=True):
        if out.hidden is not None and total is not None:
            out.hidden[span] = total.to(out.hidden.dtype)
