"""The gradients, as weighted sums of listed rows."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.product import ROWS, through_cap
from logitless.kernels.tiles import ceil_div, tiles_for
from logitless.loss.job import Gradients, Job, Upstream
from logitless.loss.screened.exact import listed_logits
from logitless.loss.screened.lists import Lists
from logitless.loss.screened.probe import Probe
from logitless.loss.screened.screen import CAPPED_CENTRE
from logitless.loss.token_kernels import softmax_gradient, unpacked

_CAPPED_CENTRE = tl.constexpr(CAPPED_CENTRE)


@kernel("first_piece", "last_list", "tokens_own", "nll_stride")
def _listed_gradient(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    stats: tl.tensor,
    of_nll: tl.tensor,
    nll_stride: tl.tensor,
    of_lse: tl.tensor,
    of_entropy: tl.tensor,
    owners: tl.tensor,
    tokens_own: tl.tensor,
    list_of_piece: tl.tensor,
    listed: tl.tensor,
    boosts: tl.tensor,
    edges: tl.tensor,
    last_list: tl.tensor,
    first_piece: tl.tensor,
    blocks: tl.tensor,
    sums: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    index, i = tl.program_id(0), tl.arange(0, ROWS)
    piece = first_piece + index
    if piece >= tl.load(edges + last_list):
        return
    own = tl.load(owners + tl.load(list_of_piece + piece) * ROWS + i)
    drawn = tl.load(listed + piece * ROWS + i)
    t, v = tl.where(tokens_own != 0, own, drawn), tl.where(tokens_own != 0, drawn, own)
    logits = listed_logits(hidden, t, weight, v, bias, dim, scale, softcap, COLS, STEP)
    gradient = softmax_gradient(
        logits, tl.maximum(t, 0), v, labels, stats, of_nll, nll_stride, of_lse, of_entropy
    )

    boost = tl.load(boosts + piece * ROWS + i, drawn >= 0, 0.0) * scale
    block = blocks + index.to(tl.int64) * ROWS * ROWS  # [drawn, own]
    if tokens_own != 0:
        gradient *= boost[None, :]
        rounded = through_cap(gradient, logits, softcap).to(blocks.dtype.element_ty)
        tl.store(block + i[None, :] * ROWS + i[:, None], rounded)
        total = tl.sum(rounded.to(tl.float32) if softcap is None else gradient * _CAPPED_CENTRE, 1)
        tl.store(sums + index * ROWS + i, total)
    else:
        gradient = through_cap(gradient * boost[:, None], logits, softcap)
        tl.store(block + i[:, None] * ROWS + i[None, :], gradient.to(blocks.dtype.element_ty))
        if bias is not None:
            tl.store(sums + index * ROWS + i, tl.sum(gradient, 0))


@kernel("first_list", "first_piece", "tokens_own")
def _combine(
    blocks: tl.tensor,
    sums: tl.tensor,
    tokens_own: tl.tensor,
    owners: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    listed: tl.tensor,
    edges: tl.tensor,
    lengths: tl.tensor,
    first_list: tl.tensor,
    first_piece: tl.tensor,
    frames: tl.tensor,
    of_lse: tl.tensor,
    true_share: tl.tensor,
    bias_out: tl.tensor,
    unit: tl.tensor,
    scale: tl.tensor,
    energies: tl.tensor,
    dim: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    parts = tl.maximum(tl.cdiv(dim, COLS), 1)
    line, part = first_list + tl.program_id(0) // parts, tl.program_id(0) % parts
    i, k, d = tl.arange(0, ROWS), tl.arange(0, STEP), part * COLS + tl.arange(0, COLS)
    piece, count = tl.load(edges + line), tl.load(lengths + line)
    names = listed + piece * ROWS + k
    block = blocks + (piece - first_piece).to(tl.int64) * ROWS * ROWS + i[:, None] + k[None, :] * ROWS
    total = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, count, STEP):
        rows = tl.maximum(tl.load(names + start), 0).to(tl.int64)
        drawn = tl.load(matrix + rows[:, None] * dim + d[None, :], (d < dim)[None, :], 0.0)
        total = tl.dot(tl.load(block + start * ROWS), drawn, total)

    own = tl.load(owners + line * ROWS + i)
    if tokens_own != 0:
        # The weights' true sum is known, so what the draws lack of it is made up along the mean row.
        missing = -_drawn_sum(sums + (piece - first_piece) * ROWS, count)
        if of_lse is not None:
            missing += tl.load(of_lse + own, own >= 0, 0.0) * true_share
        total += missing[:, None] * tl.load(frames + dim + d, d < dim, 0.0)[None, :]
    elif bias_out is not None:
        tl.store(
            bias_out + own, _drawn_sum(sums + (piece - first_piece) * ROWS, count), (own >= 0) & (part == 0)
        )
    target = out + own.to(tl.int64)[:, None] * dim + d[None, :]
    tl.store(target, total.to(out.dtype.element_ty), (own >= 0)[:, None] & (d < dim)[None, :])
    total *= 1 / (tl.load(unit) * scale)
    tl.store(energies + line * parts + part, tl.sum(tl.where(own >= 0, tl.sum(total * total, 1), 0.0)))


@triton.jit
def _drawn_sum(sums: tl.tensor, count: tl.tensor) -> tl.tensor:
    slots = tl.arange(0, 8)[:, None] * ROWS
    total = tl.zeros((8, ROWS), tl.float32)
    for start in range(0, count, 8 * ROWS):
        total += tl.load(sums + start + slots + tl.arange(0, ROWS)[None, :], start + slots < count, 0.0)
    return tl.sum(total, 0)


PIECE_BYTES = ROWS.value * (2 * ROWS.value + 4)


class Batch(NamedTuple):
    lists: range
    pieces: range


class ListedSums(NamedTuple):
    """Fills in the gradients: each tile of tokens or entries gets a weighted sum of its list's rows."""

    job: Job
    stats: Tensor
    upstream: Upstream
    found: Probe
    blocks: Tensor  # a batch's weights
    sums: Tensor  # of each piece's weights
    energies: Tensor  # terms of the gradient's squared norm, in units of the ledger's times the logits' scale

    @staticmethod
    def with_room(job: Job, stats: Tensor, upstream: Upstream, found: Probe, pieces: int) -> "ListedSums":
        slots, lines = pieces * ROWS.value, max(found.tokens.shape[0], found.entries.shape[0]) // ROWS.value
        scratch = job.head.weight.new_empty(slots * ROWS.value), stats.new_empty(slots)
        return ListedSums(job, stats, upstream, found, *scratch, stats.new_empty(lines * _parts(job)))

    def weigh(self, tokens_own: bool, lists: Lists, batch: Batch) -> None:
        """Make a batch's weights. Pieces past the end of its lists are skipped."""
        (weight, bias, scale, softcap), (hidden, labels) = self.job.head[:4], self.job.tokens[:2]
        owners = self.found.tokens if tokens_own else self.found.entries
        _listed_gradient[(len(batch.pieces),)](
            *(hidden, weight, bias, labels, self.stats, *unpacked(self.upstream)),
            *(owners, int(tokens_own), lists.list_of_piece, lists.rows, lists.boosts, lists.edges),
            *(batch.lists.stop, batch.pieces.start, self.blocks, self.sums, weight.shape[1], scale, softcap),
            **tiles_for(self.job.device).listed.options(),
        )

    def combine(
        self,
        tokens_own: bool,
        lists: Lists,
        lengths: Tensor,
        batch: Batch,
        unit: Tensor,
        gradients: Gradients,
    ) -> int:
        """Sum the batch that was last weighed. Returns how many of the `energies` this side now has."""
        (weight, _, scale, softcap), found = self.job.head[:4], self.found
        if tokens_own:
            owners, matrix, out = found.tokens, weight, gradients.hidden
        else:
            owners, matrix, out = found.entries, self.job.tokens.hidden, gradients.weight
        # With only the bias to train, the sums have no width.
        out, dim, parts = (matrix, 0, 1) if out is None else (out, weight.shape[1], _parts(self.job))
        _combine[(len(batch.lists) * parts,)](
            *(self.blocks, self.sums, int(tokens_own), owners, matrix, out, lists.rows, lists.edges, lengths),
            *(batch.lists.start, batch.pieces.start, found.frames, self.upstream.lse),
            *(scale * (1 if softcap is None else CAPPED_CENTRE), gradients.bias, unit, scale),
            *(self.energies, dim),
            **tiles_for(self.job.device).combine.options(),
        )
        return batch.lists.stop * parts


def _parts(job: Job) -> int:
    return ceil_div(job.head.dim, tiles_for(job.device).combine.cols)
