"""Exact logits of a slice of entries, consecutive or listed, folded into each row's running results."""

import triton.language as tl

from logitless.kernels.launch import kernel
from logitless.kernels.product import ROWS, block_product, tile_product, to_logits
from logitless.kernels.softmax import LOWEST, NOTHING, best_of, better
from logitless.sampling.draw_kernels import EVERYTHING
from logitless.sampling.gumbel_kernels import TILE, noisy
from logitless.sampling.settings import coldness_of, filters_of, is_valid, keys_of

# What is known of a run of entries, be it a cell or all so far. Masses and scores are relative to its top.
_TOP = tl.constexpr(0)
_ARGMAX = tl.constexpr(1)
_SCORE = tl.constexpr(2)
_TOKEN = tl.constexpr(3)
_MASS = tl.constexpr(4)
_MOMENT = tl.constexpr(5)  # the sum of mass times scaled logit
FACTS = 6
LIFT = tl.constexpr(2.0**14)  # keeps faint probabilities within float16's range


@kernel("rows", "vocab", "first")
def weigh_cells(
    hidden: tl.tensor,
    weight: tl.tensor,
    settings: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    entries: tl.tensor,
    log_weights: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    masses: tl.tensor,
    cells: tl.tensor,
    CELLS: tl.constexpr,
    STEP: tl.constexpr,
    DESCRIBED: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Each entry's mass relative to its cell's top, and the cells' facts."""
    blocks, lane = tl.cdiv(rows, ROWS), tl.arange(0, TILE)
    cell, first_row = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS
    start, slot, end = first + cell * TILE, first_row + tl.arange(0, ROWS), vocab
    if entries is not None:
        end = tl.load(count)
        if start >= end:
            return
    row, place = tl.minimum(slot, rows - 1), tl.minimum(start + lane, end - 1)
    if entries is not None:
        entry = tl.load(entries + place)
        products = tile_product(hidden, row, weight, entry, dim, TILE, STEP)
        ids = entry[None, :]
        tile, within = ids // TILE, ids % TILE
    else:
        entry, ids = place, (start + lane)[None, :]
        products = block_product(hidden, first_row, rows, weight, start, vocab, dim, TILE, STEP, DESCRIBED)
        tile, within = start // TILE, lane[None, :]
    logits = to_logits(products, entry[None, :], bias, scale, softcap)
    logits = tl.where(start + lane[None, :] < end, logits, NOTHING)
    top, argmax = best_of(logits, ids)
    top = tl.maximum(top, LOWEST)
    scaled = (logits - top[:, None]) * coldness_of(settings, row)[:, None]
    if entries is not None:
        mass = tl.exp(scaled + tl.load(log_weights + place)[None, :])
    else:
        mass = tl.exp(scaled)
    live, own, stride = slot < rows, cells + slot * CELLS + cell, rows * CELLS
    out = masses + slot[:, None] * (CELLS * TILE) + cell * TILE + lane[None, :]
    tl.store(out, mass.to(tl.bfloat16), live[:, None])
    tl.store(own + stride * _TOP, top, live)
    tl.store(own + stride * _ARGMAX, argmax, live)
    tl.store(own + stride * _MASS, tl.sum(mass, 1), live)
    tl.store(own + stride * _MOMENT, tl.sum(mass * tl.maximum(scaled, -200.0), 1), live)
    first_key, second_key = keys_of(settings, row[:, None])
    score, token = best_of(noisy(scaled, first_key, second_key, tile, within, PTX), ids)
    tl.store(own + stride * _SCORE, score, live)
    tl.store(own + stride * _TOKEN, token, live)


@kernel("rows", "vocab", "first", "width")
def fold_cells(
    cells: tl.tensor,
    settings: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    masses: tl.tensor,
    probabilities: tl.tensor,
    running: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    tokens: tl.tensor,
    argmaxes: tl.tensor,
    entropies: tl.tensor,
    CELLS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Extend a row's results by a slice. The masses become probabilities, and earlier sums shrink."""
    row, end = tl.program_id(0), vocab
    if count is not None:
        end = tl.load(count)
    if first >= end:
        return
    used, coldness = tl.minimum(tl.cdiv(end - first, TILE), CELLS), coldness_of(settings, row)
    cell, stride, resumed = tl.arange(0, CELLS)[None, :], rows * CELLS, first > 0
    own, live, so_far = cells + row * CELLS + cell, cell < used, running + row * 8 + tl.arange(0, 1)
    tops, old_top = tl.load(own + stride * _TOP, live, LOWEST), tl.load(so_far + _TOP, resumed, LOWEST)
    top, argmax = best_of(tops, tl.load(own + stride * _ARGMAX, live, 0.0))
    top, argmax = better(top, argmax, old_top, tl.load(so_far + _ARGMAX, resumed, 0.0))
    shifts, old_shift = (tops - top[:, None]) * coldness, (old_top - top) * coldness
    score, token = best_of(
        tl.load(own + stride * _SCORE, live, NOTHING) + shifts, tl.load(own + stride * _TOKEN, live, 0.0)
    )
    score, token = better(
        score,
        token,
        tl.load(so_far + _SCORE, resumed, NOTHING) + old_shift,
        tl.load(so_far + _TOKEN, resumed, 0.0),
    )
    shifts, old_shift = tl.maximum(shifts, -200.0), tl.maximum(old_shift, -200.0)
    mass, old_mass = tl.load(own + stride * _MASS, live, 0.0), tl.load(so_far + _MASS, resumed, 0.0)
    total = tl.sum(mass * tl.exp(shifts), 1) + old_mass * tl.exp(old_shift)
    moment = tl.sum((tl.load(own + stride * _MOMENT, live, 0.0) + mass * shifts) * tl.exp(shifts), 1)
    moment += (tl.load(so_far + _MOMENT, resumed, 0.0) + old_mass * old_shift) * tl.exp(old_shift)
    total = tl.where(is_valid(settings, row), total, float("nan"))
    tl.debug_barrier()
    facts = top, argmax, score, token, total, moment
    for fact in tl.static_range(6):
        tl.store(so_far + fact, facts[fact])
    token = tl.where((filters_of(settings, row)[0] == 1) | ~(tl.abs(score) < EVERYTHING), argmax, token)
    here = row + tl.arange(0, 1)
    tl.store(tokens + here, tl.minimum(token.to(tl.int64), vocab - 1))
    tl.store(argmaxes + here, tl.minimum(argmax.to(tl.int64), vocab - 1))
    tl.store(entropies + here, tl.log(total) - moment / total)

    # Slices that so far hold nothing but -inf add nothing.
    top, share = tl.sum(top), tl.sum(tl.where((total == 0) & (first + CELLS * TILE < end), 0.0, 1 / total))
    for start in range(0, used, HEIGHT):
        part = start + tl.arange(0, HEIGHT)[:, None]
        factor = tl.exp((tl.load(cells + row * CELLS + part, part < used, NOTHING) - top) * coldness) * (
            share * LIFT
        )
        place = (row * CELLS + part) * TILE + tl.arange(0, TILE)[None, :]
        tl.store(
            probabilities + place, tl.load(masses + place, part < used).to(tl.float32) * factor, part < used
        )
    if resumed:
        kept = tl.sum(old_mass * tl.exp(old_shift)) * share
        for start in range(0, width, HEIGHT * TILE // 2):
            k = start + tl.arange(0, HEIGHT * TILE // 2)
            tl.store(sums + row * width + k, tl.load(sums + row * width + k, k < width) * kept, k < width)


@kernel("rows", "first")
def add_listed_rows(
    probabilities: tl.tensor,
    weight: tl.tensor,
    entries: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    dim: tl.tensor,
    sums: tl.tensor,
    CELLS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`sums[row, split] += probabilities[row] @ weight[entries]`, each split taking a run of the slice."""
    listed = tl.minimum(tl.load(count) - first, CELLS * TILE)
    if listed <= 0:
        return
    split, splits = tl.program_id(2), tl.num_programs(2)
    slot, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLS + tl.arange(0, COLS)
    k, inside, steps = tl.arange(0, STEP), channel[None, :] < dim, tl.cdiv(listed, STEP)
    left = probabilities + tl.minimum(slot, rows - 1)[:, None] * (CELLS * TILE) + k[None, :]
    total = tl.zeros((ROWS, COLS), tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        # Past the list's end, the probabilities of the last cell are zero.
        entry = tl.load(entries + first + tl.minimum(step * STEP + k, listed - 1))
        right = tl.load(weight + entry.to(tl.int64)[:, None] * dim + channel[None, :], inside, 0.0)
        total = tl.dot(tl.load(left + step * STEP), right, total)
    out, live = (
        sums + (slot[:, None] * splits + split) * dim + channel[None, :],
        (slot[:, None] < rows) & inside,
    )
    tl.store(out, total + tl.load(out, live & (first > 0), 0.0), live)
