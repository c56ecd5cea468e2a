"""Exact logits of listed rows, and their partial results."""

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.product import ROWS, tile_product, to_logits
from logitless.kernels.softmax import (
    NOTHING,
    best_of,
    better,
    entropy_share,
    log_add_exp,
    part_entropy,
    shifted_exp,
)
from logitless.kernels.tiles import tiles_for
from logitless.loss.job import Job
from logitless.loss.token_kernels import Partials, only_real, others


@triton.jit
def listed_logits(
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


@kernel("shared", "capacity", "out_stride", "first_column")
def _listed_lse(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    tokens: tl.tensor,
    entries: tl.tensor,
    edges: tl.tensor,
    shared: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    entropy_out: tl.tensor,
    top_out: tl.tensor,
    argmax_out: tl.tensor,
    out_stride: tl.tensor,
    first_column: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tile, share = tl.program_id(0), tl.program_id(1)
    t = tl.load(tokens + tile * ROWS + tl.arange(0, ROWS))
    edge = edges + tl.where(shared != 0, 0, tile)
    first, last = tl.load(edge), tl.minimum(tl.load(edge + 1), capacity)
    if tl.load(tokens + tile * ROWS) < 0:  # launched before the ignored tokens were counted
        return
    lse, highest = tl.full((ROWS,), NOTHING, tl.float32), tl.full((ROWS,), NOTHING, tl.float32)
    entropy, best = tl.zeros_like(lse), tl.zeros_like(lse)
    for piece in range(first + share, last, tl.num_programs(1)):
        v = tl.load(entries + piece * COLS + tl.arange(0, COLS))
        logits = listed_logits(hidden, t, weight, v, bias, dim, scale, softcap, COLS, STEP)
        logits = only_real(logits, v >= 0)
        if top_out is not None:
            piece_highest, piece_best = best_of(logits, v[None, :])
            highest, best = better(highest, best, piece_highest, piece_best)
        logits = others(logits, tl.load(labels + tl.maximum(t, 0)), v)
        values, top = shifted_exp(logits)
        total = tl.sum(values, 1)
        piece_lse = top + tl.log(total)
        joint = log_add_exp(lse, piece_lse)
        if entropy_out is not None:
            within = part_entropy(logits, values, top, total)
            entropy = entropy_share(lse, entropy, joint) + entropy_share(piece_lse, within, joint)
        lse = joint
    written = (t >= 0) & ((shared == 0) | (last > first))
    at = t.to(tl.int64) * out_stride + first_column + share
    tl.store(out + at, lse, written)
    if entropy_out is not None:
        tl.store(entropy_out + at, entropy, written)
    if top_out is not None:
        tl.store(top_out + at, highest, written)
        tl.store(argmax_out + at, best, written)


def listed_lse(
    job: Job,
    tokens: Tensor,
    tiles: int,
    out: Partials,
    columns: range,
    entries: Tensor,
    edges: Tensor,
    shared: bool = False,
) -> None:
    """Write the partial results of each tile's list of entries.

    Each of the `columns` of `out` takes a share of the pieces. A `shared` list serves every tile, and
    writes nothing if it is empty.
    """
    head = job.head
    _listed_lse[(tiles, len(columns))](
        *(job.tokens.hidden, head.weight, head.bias, job.tokens.labels, tokens),
        *(entries, edges, int(shared), entries.shape[0] // ROWS.value),
        *(*out[:4], out.lse.stride(0), columns.start, head.dim, head.scale, head.softcap),
        **tiles_for(job.device).listed.options(),
    )
