"""The dense engine's first product, whose epilogue leaves each tile's statistics or its gradient."""

import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.product import ROWS, block_product, operand, through_cap, tile_at, to_logits
from logitless.kernels.softmax import NOTHING, best_of, part_entropy, shifted_exp
from logitless.kernels.tiles import ceil_div, tiles_for
from logitless.loss.job import Asked, Tokens, Upstream
from logitless.loss.token_kernels import (
    Partials,
    low_rank,
    only_real,
    others,
    softmax_gradient,
    uniform_upstream,
    unpacked,
)

UNSHIFTED_RANGE = tl.constexpr(50.0)


@triton.jit
def exp_shift(tile_lse: tl.tensor, exps: tl.tensor) -> tl.tensor:
    """What is subtracted from a token's logits in one tile before they are exponentiated."""
    unshifted = tile_lse == NOTHING
    if exps.dtype.element_ty == tl.bfloat16:
        unshifted |= tl.abs(tile_lse) < UNSHIFTED_RANGE
    return tl.where(unshifted, 0.0, tile_lse)


@kernel("tokens", "vocab", "first", "nll_stride")
def _dense_tiles(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    features: tl.tensor,
    up: tl.tensor,
    rank: tl.tensor,
    labels: tl.tensor,
    entry_weights: tl.tensor,
    out: tl.tensor,
    partial_lse: tl.tensor,
    partial_entropy: tl.tensor,
    partial_top: tl.tensor,
    partial_argmax: tl.tensor,
    partial_sums: tl.tensor,
    first: tl.tensor,
    stats: tl.tensor,
    of_nll: tl.tensor,
    nll_stride: tl.tensor,
    of_lse: tl.tensor,
    of_entropy: tl.tensor,
    of_logit_sum: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    DESCRIBED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    row_tiles, parts = tl.cdiv(tokens, ROWS), tl.cdiv(vocab, COLS)
    for work in tl.range(tl.program_id(0), row_tiles * parts, tl.num_programs(0), flatten=PERSISTENT):
        tile, part = tile_at(work, row_tiles, parts, BAND)
        row, col = tile * ROWS, part * COLS
        products = block_product(hidden, row, tokens, weight, col, vocab, dim, COLS, STEP, DESCRIBED)
        if up is not None:
            products = block_product(
                features, row, tokens, up, col, vocab, rank, COLS, 16, False, add_to=products
            )
        t, v = row + tl.arange(0, ROWS), col + tl.arange(0, COLS)
        entries = tl.minimum(v, vocab - 1)
        logits = to_logits(products, entries, bias, scale, softcap)
        if stats is None:
            slot = t.to(tl.int64) * parts + part
            if entry_weights is not None:
                weighted = logits * tl.load(entry_weights + v, v < vocab, 0.0)[None, :]
                tl.store(partial_sums + slot, tl.sum(weighted, 1), t < tokens)
            real = only_real(logits, v < vocab)
            if partial_top is not None:
                highest, best = best_of(real, v[None, :])
                tl.store(partial_top + slot, highest, t < tokens)
                tl.store(partial_argmax + slot, best, t < tokens)
            rest = others(real, tl.load(labels + t, t < tokens, 0), v)
            values, top = shifted_exp(rest)
            total = tl.sum(values, 1)
            if partial_entropy is not None:
                tl.store(partial_entropy + slot, part_entropy(rest, values, top, total), t < tokens)
            tile_lse = top + tl.log(total)
            tl.store(partial_lse + slot, tile_lse, t < tokens)
            if out is not None:
                values = through_cap(
                    values * tl.exp(top - exp_shift(tile_lse, out))[:, None], logits, softcap
                )
        else:
            valid = tl.minimum(t, tokens - 1)
            values = softmax_gradient(
                logits, valid, first + entries, labels, stats, of_nll, nll_stride, of_lse, of_entropy
            )
            if of_logit_sum is not None:
                weights = tl.load(entry_weights + first + entries)
                values += uniform_upstream(valid, stats, of_logit_sum)[:, None] * weights[None, :]
            values = through_cap(values, logits, softcap) * scale
        if out is not None:
            block = out + row.to(tl.int64) * parts * COLS + col
            offsets = tl.arange(0, ROWS)[:, None] * (parts * COLS) + tl.arange(0, COLS)[None, :]
            tl.store(block + offsets, values.to(out.dtype.element_ty), (t < tokens)[:, None])


def parts_of(head: Head) -> int:
    """Tiles across the vocabulary."""
    return ceil_div(head.vocab, tiles_for(head.weight.device).dense.cols)


def exponentiate(head: Head, tokens: Tokens, asked: Asked, exps: Tensor | None, partials: Partials) -> None:
    """Fill `partials`, and `exps` with `exp(logits - exp_shift)`, which is zero at the labels."""
    _launch(head, tokens, asked.entry_weights, exps, *partials, 0, None, None, 0, None, None, None)


def differentiate(
    first: int, head: Head, tokens: Tokens, asked: Asked, stats: Tensor, upstream: Upstream, out: Tensor
) -> None:
    """Fill `out` with the gradient for a slice of the head that starts at entry `first`."""
    no_partials = (None,) * len(Partials._fields)
    _launch(
        head,
        tokens,
        asked.entry_weights,
        out,
        *no_partials,
        first,
        stats,
        *unpacked(upstream),
        upstream.logit_sum,
    )


def _launch(head: Head, tokens: Tokens, *arguments: object) -> None:
    (vocab, dim), count, tiles = head.weight.shape, tokens.hidden.shape[0], tiles_for(head.weight.device)
    tile, described = tiles.dense, tiles.copy_engine and dim % 8 == 0
    _dense_tiles[(tiles.programs(tile, ceil_div(count, ROWS.value) * ceil_div(vocab, tile.cols)),)](
        operand(tokens.hidden, ROWS.value, tile.step, described),
        operand(head.weight, tile.cols, tile.step, described),
        *(head.bias, count, vocab, dim, head.scale, head.softcap, *low_rank(head, tokens)),
        *(tokens.labels, *arguments),
        DESCRIBED=described,
        BAND=tile.band,
        PERSISTENT=tile.resident > 0 and described and head.up is None,
        **tile.options(),
    )
