"""The 16-bit products over listed rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.product import ROWS, through_cap, tile_product, to_logits
from logitless.kernels.softmax import NOTHING, log_add_exp, shifted_exp
from logitless.kernels.tiles import ceil_div, tiles_for
from logitless.loss.job import Job, Upstream
from logitless.loss.screened.lists import Lists
from logitless.loss.token_kernels import others, softmax_gradient

# Under a cap, the share of the mean row that is treated as common to all entries: every slope of the
# cap is within a half of it.
CAPPED_CENTRE = 0.5
_CAPPED_CENTRE = tl.constexpr(CAPPED_CENTRE)


@triton.jit
def _listed_logits(
    hidden: tl.tensor,
    t: tl.tensor,
    weight: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    t, v = tl.maximum(t, 0), tl.maximum(v, 0)
    return to_logits(tile_product(hidden, t, weight, v, dim, COLS, STEP), v, bias, scale, softcap)


@triton.jit(do_not_specialize=["out_stride", "capacity"])
def _listed_lse(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    tokens: tl.tensor,
    entries: tl.tensor,
    first_pieces: tl.tensor,
    counts: tl.tensor,
    capacity: tl.tensor,
    floors: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tile, share = tl.program_id(0), tl.program_id(1)
    slots = tile * ROWS + tl.arange(0, ROWS)
    t = tl.load(tokens + slots)
    first, pieces = tl.load(first_pieces + tile), tl.cdiv(tl.minimum(tl.load(counts + tile), capacity), COLS)
    lse = tl.full((ROWS,), NOTHING, tl.float32)
    for piece in range(first + share, first + pieces, tl.num_programs(1)):
        v = tl.load(entries + piece * COLS + tl.arange(0, COLS))
        logits = _listed_logits(hidden, t, weight, v, bias, dim, scale, softcap, COLS, STEP)
        values, top = shifted_exp(others(logits, tl.load(labels + tl.maximum(t, 0)), v, v >= 0))
        values -= tl.minimum(values, tl.exp(tl.load(floors + slots) - top)[:, None])
        lse = log_add_exp(lse, top + tl.log(tl.sum(values, 1)))
    tl.store(out + t.to(tl.int64) * out_stride + share, lse, t >= 0)


def listed_lse(job: Job, tokens: Tensor, lists: Lists, capacity: int, floors: Tensor, out: Tensor) -> None:
    """Write the log of the sum of `max(exp(logit) - exp(floor), 0)` over each tile's list, label apart.

    `out` is `[all tokens, shares]`, and each share takes some of a list's pieces.
    """
    head = job.head
    _listed_lse[(len(lists.counts), out.shape[1])](
        *(job.tokens.hidden, head.weight, head.bias, job.tokens.labels, tokens),
        *(lists.rows, lists.first_piece, lists.counts, capacity, floors, out, out.stride(0)),
        *(head.dim, head.scale, head.softcap),
        **tiles_for(job.device).listed.options(),
    )


@triton.jit(do_not_specialize=["first_piece", "tokens_own", "nll_stride"])
def _listed_gradient(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    stats: tl.tensor,
    of_nll: tl.tensor,
    nll_stride: tl.tensor,
    of_lse: tl.tensor,
    owners: tl.tensor,
    tokens_own: tl.tensor,
    list_of_piece: tl.tensor,
    listed: tl.tensor,
    boosts: tl.tensor,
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
    own = tl.load(owners + tl.load(list_of_piece + piece) * ROWS + i)
    drawn = tl.load(listed + piece * ROWS + i)
    t, v = tl.where(tokens_own != 0, own, drawn), tl.where(tokens_own != 0, drawn, own)
    logits = _listed_logits(hidden, t, weight, v, bias, dim, scale, softcap, COLS, STEP)
    gradient = softmax_gradient(logits, tl.maximum(t, 0), v, labels, stats, of_nll, nll_stride, of_lse)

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


@triton.jit(do_not_specialize=["first_list", "first_piece", "summed"])
def _combine(
    blocks: tl.tensor,
    sums: tl.tensor,
    summed: tl.tensor,
    matrix: tl.tensor,
    owners: tl.tensor,
    listed: tl.tensor,
    first_pieces: tl.tensor,
    counts: tl.tensor,
    first_list: tl.tensor,
    first_piece: tl.tensor,
    centre: tl.tensor,
    true_sums: tl.tensor,
    out: tl.tensor,
    drawn_sums: tl.tensor,
    energies: tl.tensor,
    dim: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    parts = tl.maximum(tl.cdiv(dim, COLS), 1)
    line, part = first_list + tl.program_id(0) // parts, tl.program_id(0) % parts
    i, k, d = tl.arange(0, ROWS), tl.arange(0, STEP), part * COLS + tl.arange(0, COLS)
    piece, count = tl.load(first_pieces + line), tl.load(counts + line)
    names = listed + piece * ROWS + k
    block = blocks + (piece - first_piece).to(tl.int64) * ROWS * ROWS + i[:, None] + k[None, :] * ROWS
    total = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, count, STEP):
        rows = tl.maximum(tl.load(names + start), 0).to(tl.int64)
        weights = tl.load(block + start * ROWS)
        total = tl.dot(
            weights, tl.load(matrix + rows[:, None] * dim + d[None, :], (d < dim)[None, :], 0.0), total
        )

    own = tl.load(owners + line * ROWS + i)
    if summed != 0:
        eight = tl.arange(0, 8)[:, None]
        partial_sums = tl.zeros((8, ROWS), tl.float32)
        for start in range(0, tl.cdiv(count, ROWS), 8):
            at = sums + (piece - first_piece + start + eight) * ROWS + i[None, :]
            partial_sums += tl.load(at, (start + eight) * ROWS < count, 0.0)
        drawn_sum = tl.sum(partial_sums, 0)
        tl.store(drawn_sums + own, drawn_sum, (own >= 0) & (part == 0))
        missing = tl.load(true_sums + own, own >= 0, 0.0) - drawn_sum
        total += missing[:, None] * tl.load(centre + d, d < dim, 0.0)[None, :]
    target = out + own.to(tl.int64)[:, None] * dim + d[None, :]
    tl.store(target, total.to(out.dtype.element_ty), (own >= 0)[:, None] & (d < dim)[None, :])
    tl.store(energies + line * parts + part, tl.sum(tl.where(own >= 0, tl.sum(total * total, 1), 0.0)))


class Side(NamedTuple):
    """One gradient: each tile of `owners` gets a weighted sum of the rows of `matrix` in its list."""

    tokens_own: bool
    owners: Tensor
    matrix: Tensor
    # Whatever the drawn weights' sum lacks of its true value is made up along `centre`.
    centre: Tensor
    true_sums: Tensor
    out: Tensor | None
    drawn_sums: Tensor


PIECE_BYTES = ROWS.value * (2 * ROWS.value + 4)


def listed_sums(
    job: Job, stats: Tensor, upstream: Upstream, side: Side, lists: Lists, batches: list[tuple[range, range]]
) -> Tensor:
    """Fill `side.out`, a batch of (lists, their pieces) at a time, and return its squared norm."""
    head, tiles = job.head, tiles_for(job.device)
    dim = 0 if side.out is None else head.dim
    parts = max(1, ceil_div(dim, tiles.combine.cols))
    most = max(len(pieces) for _, pieces in batches)
    blocks = side.matrix.new_empty(most, ROWS.value, ROWS.value)
    sums, energies = stats.new_empty(most, ROWS.value), stats.new_empty(len(lists.counts), parts)
    every_piece = torch.arange(batches[-1][1].stop, dtype=torch.int32, device=job.device)
    list_of_piece = torch.searchsorted(lists.first_piece[1:], every_piece, right=True, out_int32=True)
    for lines, pieces in batches:
        _listed_gradient[(len(pieces),)](
            *(job.tokens.hidden, head.weight, head.bias, job.tokens.labels),
            *(stats, upstream.nll, upstream.nll.stride(0), upstream.lse, side.owners, int(side.tokens_own)),
            *(list_of_piece, lists.rows, lists.boosts, pieces.start, blocks, sums),
            *(head.dim, head.scale, head.softcap),
            **tiles.listed.options(),
        )
        _combine[(len(lines) * parts,)](
            *(blocks, sums, int(side.tokens_own or job.needs.bias), side.matrix, side.owners),
            *(lists.rows, lists.first_piece, lists.counts, lines.start, pieces.start),
            *(side.centre, side.true_sums, blocks if side.out is None else side.out),
            *(side.drawn_sums, energies, dim),
            **tiles.combine.options(),
        )
    return energies.sum()
