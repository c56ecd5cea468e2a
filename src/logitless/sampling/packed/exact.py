"""Exact logits, of listed entries or of all. Both sum in one order, so they agree bit for bit."""

import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.product import operand, tile_product, to_logits
from logitless.kernels.softmax import NOTHING
from logitless.kernels.tiles import Tile, ceil_div, tiles_for
from logitless.sampling.draw_kernels import nan_first
from logitless.sampling.gumbel_kernels import TILE
from logitless.sampling.layout import block_for
from logitless.sampling.packed.tally import LISTED, MISSES, RESCORED, WHOLE, resting
from logitless.sampling.penalties import Penalties

_LISTED = Tile(64, 128, 4, 4, resident=3)
_WHOLE = {
    tile.cols: tile
    for tile in (
        Tile(16, 128, 4, 3, resident=2),
        Tile(32, 128, 4, 3, resident=2),
        Tile(64, 128, 8, 4, resident=1),
        Tile(128, 64, 8, 5, resident=1),
        Tile(256, 64, 8, 4, resident=1),
    )
}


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


@kernel("rows", "vocab", "suppress_stride", "most_listed")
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
    most_listed: tl.tensor,
    counters: tl.tensor,
    next_counters: tl.tensor,
    logits: tl.tensor,
    tops: tl.tensor,
    COLS: tl.constexpr,
    HEIGHT: tl.constexpr,
    STEP: tl.constexpr,
    DESCRIBED: tl.constexpr,
) -> None:
    tiles, blocks, count = tl.cdiv(vocab, TILE), tl.cdiv(rows, COLS), vocab
    if listed is not None:
        count = tl.load(counters + LISTED)
        given_up = resting(counters) | (count > most_listed)
        tl.store(counters + tl.where(given_up, WHOLE, RESCORED), 1, tl.program_id(0) == 0)
        count = tl.where(given_up, 0, count)
    elif counters is not None:
        whole = tl.load(counters + WHOLE)
        tl.store(next_counters + MISSES, (tl.load(counters + MISSES) + 1) * whole, tl.program_id(0) == 0)
        count *= whole
    works = tl.cdiv(count, HEIGHT) * blocks
    for work in tl.range(tl.program_id(0), works, tl.num_programs(0), flatten=DESCRIBED):
        place, slot = (
            work // blocks * HEIGHT + tl.arange(0, HEIGHT),
            work % blocks * COLS + tl.arange(0, COLS),
        )
        entries, own = tl.minimum(place, count - 1), tl.minimum(slot, rows - 1)
        if listed is not None:
            marks = tl.load(listed + vocab + place, place < count, 0)
            entries = tl.load(listed + entries).to(tl.int32)
        if DESCRIBED:
            total = tile_product(
                weight, work // blocks * HEIGHT, hidden, work % blocks * COLS, dim, COLS, STEP, True
            )
        else:
            total = tl.zeros((HEIGHT, COLS), tl.float32)
            total = tile_product(weight, entries, hidden, own, dim, COLS, STEP, add_to=total)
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


def describable(head: Head, hidden: Tensor) -> bool:
    aligned = (head.dim * 2 | hidden.data_ptr() | head.weight.data_ptr()) % 16 == 0
    return aligned and tiles_for(hidden.device).copy_engine


def exact_logits(
    head: Head,
    hidden: Tensor,
    penalties: Penalties,
    logits: Tensor,
    tops: Tensor,
    counters: Tensor | None = None,
    *,
    listed: Tensor | None = None,
    most_listed: int = 0,
    next_counters: Tensor | None = None,
) -> None:
    """Fill `[rows, whole tiles]` logits and the tiles' maxima.

    With `listed`, only its entries, for the rows that marked them, unless there are more than `most_listed`.
    With `next_counters`, only if the `counters` ask for the whole head, which those are told.
    """
    (rows, tiles), shapes = tops.shape, tiles_for(hidden.device)
    masked = penalties.suppress is not None or penalties.seen is not None  # which takes more registers
    cols = max(16, min(block_for(rows), 128 if masked else 256))
    tile, height = (_LISTED, TILE.value // 2) if listed is not None else (_WHOLE[cols], TILE.value)
    described = listed is None and cols >= 64 and describable(head, hidden)
    programs = tiles * ceil_div(rows, cols)
    if described or counters is not None:  # which prefetch across tiles, or may find nothing to do
        programs = shapes.programs(tile, programs)
    _exact[(programs,)](
        *(operand(head.weight, height, tile.step, described), operand(hidden, cols, tile.step, described)),
        *(rows, head.vocab, head.dim, *head[1:4], *penalties.arguments()),
        *(listed, most_listed, counters, next_counters, logits, tops),
        COLS=cols,
        HEIGHT=height,
        STEP=tile.step,
        DESCRIBED=described,
        num_warps=tile.warps,
        num_stages=shapes.stages(2 * tile.step * (height + cols), tile.stages),
    )
