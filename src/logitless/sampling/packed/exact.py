"""Exact logits, of listed entries or of all. Both sum in one order, so they agree bit for bit."""

import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.product import tile_product, to_logits
from logitless.kernels.softmax import NOTHING
from logitless.kernels.tiles import ceil_div, tiles_for
from logitless.sampling.draw_kernels import nan_first
from logitless.sampling.gumbel_kernels import TILE
from logitless.sampling.layout import block_for
from logitless.sampling.penalties import Penalties

_STEP = tl.constexpr(128)


@triton.jit
def penalized(
    logits: tl.tensor,
    row: tl.tensor,
    entry: tl.tensor,
    vocab: tl.tensor,
    suppress: tl.tensor,
    suppress_stride: tl.tensor,
    seen: tl.tensor,
    penalty: tl.tensor,
) -> tl.tensor:
    """`Penalties.apply`, which never reverses an order, so it maps a bound to a bound."""
    if seen is not None:
        factor = tl.where(logits < 0, penalty, tl.div_rn(1.0, penalty))
        logits = tl.where(tl.load(seen + row * vocab + entry), logits * factor, logits)
    if suppress is not None:
        logits = tl.where(tl.load(suppress + row * suppress_stride + entry), NOTHING, logits)
    return logits


@kernel("rows", "vocab", "suppress_stride")
def _exact(
    weight: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    suppress: tl.tensor,
    suppress_stride: tl.tensor,
    seen: tl.tensor,
    penalty: tl.tensor,
    listed: tl.tensor,
    counter: tl.tensor,
    logits: tl.tensor,
    tops: tl.tensor,
    COLS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    tiles, blocks, count = tl.cdiv(vocab, TILE), tl.cdiv(rows, COLS), vocab
    if listed is not None:
        count = tl.load(counter)
    elif counter is not None:
        count *= tl.load(counter)
    for work in range(tl.program_id(0), tl.cdiv(count, HEIGHT) * blocks, tl.num_programs(0)):
        place, slot = (
            work // blocks * HEIGHT + tl.arange(0, HEIGHT),
            work % blocks * COLS + tl.arange(0, COLS),
        )
        entries, own = tl.minimum(place, count - 1), tl.minimum(slot, rows - 1)
        if listed is not None:
            marks = tl.load(listed + vocab + place, place < count, 0)
            entries = tl.load(listed + entries).to(tl.int32)
        total = tl.zeros((HEIGHT, COLS), tl.float32)
        total = tile_product(weight, entries, hidden, own, dim, COLS, _STEP, add_to=total)
        entry, row, live = entries[:, None], own.to(tl.int64)[None, :], slot[None, :] < rows
        exact = to_logits(total, entry, bias, scale, softcap)
        exact = penalized(exact, row, entry, vocab, suppress, suppress_stride, seen, penalty)
        if listed is not None:
            out, tile = logits + row * tiles * TILE + entry, row * tiles + entry // TILE
            live &= (marks[:, None] >> row) & 1 != 0
            tl.store(out, exact, live)
            tl.atomic_max(tops + tile, nan_first(exact), live, sem="relaxed")
        else:
            exact = tl.where(place[:, None] < count, exact, NOTHING)
            tl.store(logits + row * tiles * TILE + place[:, None], exact, live)
            tl.store(tops + slot * tiles + work // blocks, tl.max(nan_first(exact), 0), slot < rows)


def exact_logits(
    head: Head,
    hidden: Tensor,
    penalties: Penalties,
    logits: Tensor,
    tops: Tensor,
    counter: Tensor | None = None,
    listed: Tensor | None = None,
) -> None:
    """Fill `[rows, whole tiles]` logits and the tiles' maxima.

    With `listed`, only its first `counter` entries, for the rows that marked them.
    Without, a `counter` of 0 skips the work and 1 asks for it.
    """
    rows, tiles = tops.shape
    cols, shapes = max(16, block_for(rows)), tiles_for(hidden.device)
    height, stages = (TILE.value, 3) if listed is None else (64, 4)
    programs = tiles * ceil_div(rows, cols)
    if counter is not None:  # most programs would find nothing to do
        programs = min(programs, 3 * shapes.multiprocessors)
    _exact[(programs,)](
        *(head.weight, hidden, rows, head.vocab, head.dim, head.bias, head.scale, head.softcap),
        *(*penalties.arguments(), listed, counter, logits, tops),
        COLS=cols,
        HEIGHT=height,
        num_stages=shapes.stages(2 * _STEP.value * (height + cols), stages),
    )
