"""What `small.py` does in Triton only because PyTorch's calls take the host longer than the work takes."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.product import ROWS
from logitless.kernels.tiles import ceil_div, round_up, tiles_for
from logitless.loss.objective import RESULT_COLUMNS
from logitless.loss.token_kernels import COUNTED, NLL, STAT_COLUMNS

_BLOCK, _RESULT_COLUMNS = tl.constexpr(1024), tl.constexpr(RESULT_COLUMNS)


@kernel("tokens", "averaged")
def _total(
    stats: tl.tensor, tokens: tl.tensor, averaged: tl.tensor, loss: tl.tensor, share: tl.tensor
) -> None:
    losses, counted = tl.zeros((_BLOCK,), tl.float32), tl.zeros((_BLOCK,), tl.float32)
    for start in range(0, tokens, _BLOCK):
        t = start + tl.arange(0, _BLOCK)
        losses += tl.load(stats + t * STAT_COLUMNS + NLL, t < tokens, 0.0)
        counted += tl.load(stats + t * STAT_COLUMNS + COUNTED, t < tokens, 0.0)
    count = tl.maximum(tl.sum(counted) * averaged, 1.0)
    tl.store(loss, tl.div_rn(tl.sum(losses), count))
    tl.store(share, tl.div_rn(1.0, count))


@kernel("tokens")
def _columns(
    stats: tl.tensor,
    tokens: tl.tensor,
    nll: tl.tensor,
    lse: tl.tensor,
    entropy: tl.tensor,
    logit_sum: tl.tensor,
    argmax: tl.tensor,
    top_logit: tl.tensor,
) -> None:
    t, targets = (
        tl.program_id(0) * ROWS + tl.arange(0, ROWS),
        (nll, lse, entropy, logit_sum, argmax, top_logit),
    )
    for i in tl.static_range(len(targets)):
        tl.store(
            targets[i] + t, tl.load(stats + t * STAT_COLUMNS + _RESULT_COLUMNS[i], t < tokens), t < tokens
        )


class Results(NamedTuple):
    """As in `RESULT_COLUMNS`. A sum or a mean has only the first."""

    nll: Tensor
    lse: Any = None
    entropy: Any = None
    logit_sum: Any = None
    argmax: Any = None
    top_logit: Any = None


def results(stats: Tensor, reduction: str) -> tuple[Results, Tensor | None]:
    """And each token's share in a sum or a mean."""
    count = stats.shape[0]
    if reduction == "none":
        columns = Results(*(stats.new_empty(count) for _ in RESULT_COLUMNS))
        _columns[(ceil_div(count, ROWS.value),)](stats, count, *columns)
        return columns, None
    loss, share = stats.new_empty(()), stats.new_empty(())
    _total[(1,)](stats, count, int(reduction == "mean"), loss, share)
    return Results(loss), share


@kernel("height", "depth")
def _back_product(
    block: tl.tensor,
    padded: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    dim: tl.tensor,
    span: tl.tensor,
    TRANSPOSED: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    parts, first = tl.cdiv(dim, COLS), tl.program_id(1) * span
    i, d = (
        tl.program_id(0) // parts * ROWS + tl.arange(0, ROWS),
        tl.program_id(0) % parts * COLS + tl.arange(0, COLS),
    )
    sums = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(first, tl.minimum(first + span, depth), STEP):
        k = start + tl.arange(0, STEP)  # the block's rows are padded to whole tiles
        if TRANSPOSED:
            left = tl.load(block + k[None, :] * padded + i[:, None], (k < depth)[None, :], 0.0)
        else:
            left = tl.load(block + i[:, None] * padded + k[None, :], (i < height)[:, None], 0.0)
        right = tl.load(
            matrix + k[:, None] * dim + d[None, :], (k < depth)[:, None] & (d < dim)[None, :], 0.0
        )
        sums = tl.dot(left, right, sums)
    target = out + (tl.program_id(1) * height + i)[:, None] * dim + d[None, :]
    tl.store(target, sums.to(out.dtype.element_ty), (i < height)[:, None] & (d < dim)[None, :])


@kernel("splits")
def _gather_splits(
    sums: tl.tensor, splits: tl.tensor, factors: tl.tensor, out: tl.tensor, dim: tl.tensor
) -> None:
    t, d = tl.program_id(0), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    row = tl.zeros((_BLOCK,), tl.float32)
    for split in range(splits):
        row += tl.load(sums + (split * tl.num_programs(0) + t) * dim + d, d < dim, 0.0)
    if factors is not None:
        row *= tl.load(factors + t)
    tl.store(out + t * dim + d, row.to(out.dtype.element_ty), d < dim)


def _launch(block: Tensor, matrix: Tensor, out: Tensor, span: int, transposed: bool) -> None:
    tile, (depth, dim), height = tiles_for(block.device).listed, matrix.shape, out.shape[-2]
    grid = ceil_div(height, ROWS.value) * ceil_div(dim, tile.cols), ceil_div(depth, span)
    _back_product[grid](
        block, block.shape[1], matrix, out, height, depth, dim, span, TRANSPOSED=transposed, **tile.options()
    )


def weight_gradient(block: Tensor, scaled_hidden: Tensor, vocab: int) -> Tensor:
    out = scaled_hidden.new_empty(vocab, scaled_hidden.shape[1])
    _launch(block, scaled_hidden, out, round_up(len(block), ROWS.value), transposed=True)
    return out


def hidden_gradient(block: Tensor, factors: Tensor | None, weight: Tensor) -> Tensor:
    """Few tokens make few tiles, so the vocabulary is split among the multiprocessors."""
    (vocab, dim), count = weight.shape, len(block)
    tiles = ceil_div(count, ROWS.value) * ceil_div(dim, ROWS.value)
    wanted = max(1, min(32, 2 * tiles_for(block.device).multiprocessors // tiles))
    span = round_up(ceil_div(vocab, wanted), ROWS.value)
    sums, out = (
        block.new_empty(ceil_div(vocab, span), count, dim, dtype=torch.float32),
        block.new_empty(count, dim),
    )
    _launch(block, weight, sums, span, transposed=False)
    _gather_splits[count, ceil_div(dim, _BLOCK.value)](sums, len(sums), factors, out, dim)
    return out
