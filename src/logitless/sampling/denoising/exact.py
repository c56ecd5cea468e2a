"""Exact logits of a slice of entries, consecutive or listed, folded into each row's running results."""

import triton.language as tl

from logitless.kernels.launch import kernel
from logitless.kernels.product import LOG2E, ROWS, block_product, tile_product, to_logits
from logitless.kernels.softmax import LOWEST, NOTHING, best_of, better, part_entropy
from logitless.sampling.denoising.podium import enter, winner
from logitless.sampling.draw_kernels import joined
from logitless.sampling.gumbel_kernels import TILE, noisy
from logitless.sampling.settings import coldness_of, filters_of, is_valid, keys_of

# What is known of a run of entries, be it a cell or all so far. Its mass is relative to its top.
TOP = tl.constexpr(0)
_ARGMAX = tl.constexpr(1)
LOG_MASS = tl.constexpr(2)
_ENTROPY = tl.constexpr(3)
FACTS = tl.constexpr(4)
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
    SLICE: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    DESCRIBED: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    """The facts of each row's cells of `COLS` entries, and each entry's mass relative to its cell's top."""
    blocks, lane, end = tl.cdiv(rows, ROWS), tl.arange(0, COLS), vocab
    if entries is not None:
        end = tl.load(count)
    works = tl.cdiv(tl.minimum(tl.maximum(end - first, 0), SLICE), COLS) * blocks
    for work in tl.range(tl.program_id(0), works, tl.num_programs(0), flatten=PERSISTENT):
        cell, first_row = work // blocks, work % blocks * ROWS
        start, slot = first + cell * COLS, first_row + tl.arange(0, ROWS)
        row, place = tl.minimum(slot, rows - 1), tl.minimum(start + lane, end - 1)
        if entries is not None:
            entry = tl.load(entries + place)
            products = tile_product(hidden, row, weight, entry, dim, COLS, STEP)
        else:
            entry = place
            products = block_product(
                hidden, first_row, rows, weight, start, vocab, dim, COLS, STEP, DESCRIBED
            )
        logits = tl.where(
            lane[None, :] < end - start, to_logits(products, entry, bias, scale, softcap), NOTHING
        )
        top, best_lane = best_of(logits, lane[None, :])
        top = tl.maximum(top, LOWEST)
        live, own, stride = slot < rows, cells + slot * (SLICE // COLS) + cell, rows * (SLICE // COLS)
        tl.store(own + stride * TOP, top, live)
        tl.store(own + stride * _ARGMAX, best_lane + start, live)
        scaled = (logits - top[:, None]) * coldness_of(settings, row)[:, None]
        if entries is not None:
            mass = tl.exp2(scaled * LOG2E + (tl.load(log_weights + place) * LOG2E)[None, :])
        else:
            mass = tl.exp2(scaled * LOG2E)
        total = tl.sum(mass, 1)
        tl.store(own + stride * LOG_MASS, tl.log(total), live)
        tl.store(own + stride * _ENTROPY, part_entropy(scaled, mass, tl.zeros_like(top), total), live)
        tl.store(
            masses + slot[:, None] * SLICE + cell * COLS + lane[None, :], mass.to(tl.bfloat16), live[:, None]
        )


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
    podium: tl.tensor,
    SLICE: tl.constexpr,
    COLS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Extend a row's results by a slice. The masses become probabilities, and earlier sums shrink."""
    row, end = tl.program_id(0), vocab
    if count is not None:
        end = tl.load(count)
    if first >= end:
        return
    CELLS: tl.constexpr = SLICE // COLS
    used, coldness = tl.minimum(tl.cdiv(end - first, COLS), CELLS), coldness_of(settings, row)
    cell, stride, resumed = tl.arange(0, CELLS)[None, :], rows * CELLS, first > 0
    own, live, so_far = cells + row * CELLS + cell, cell < used, running + row * FACTS + tl.arange(0, 1)
    tops, old_top = tl.load(own + stride * TOP, live, LOWEST), tl.load(so_far + TOP, resumed, LOWEST)
    places = tl.load(own + stride * _ARGMAX, live, 0.0)
    log_masses, entropies = (
        tl.load(own + stride * LOG_MASS, live, NOTHING),
        tl.load(own + stride * _ENTROPY, live, 0.0),
    )
    old_log_mass, old_entropy = (
        tl.load(so_far + LOG_MASS, resumed, NOTHING),
        tl.load(so_far + _ENTROPY, resumed, 0.0),
    )
    top, argmax = best_of(tops, places)
    top, argmax = better(top, argmax, old_top, tl.load(so_far + _ARGMAX, resumed, 0.0))
    log_mass, entropy = joined(tops, log_masses, entropies, top, coldness)
    log_mass, entropy = joined(
        tl.join(old_top, top), tl.join(old_log_mass, log_mass), tl.join(old_entropy, entropy), top, coldness
    )
    tl.debug_barrier()
    facts = top, argmax, log_mass, entropy
    for fact in tl.static_range(FACTS):
        tl.store(so_far + fact, facts[fact])
    if count is None:  # the cells' best entries give the race a score to beat
        first_key, second_key = keys_of(settings, row)
        ids = places.to(tl.int32)
        score, token = best_of(
            noisy(tops * coldness, first_key, second_key, ids // TILE, ids % TILE, PTX), ids
        )
        enter(podium + row, tl.sum(score), tl.sum(token).to(tl.int32), resumed)

    top, share = tl.sum(top), tl.sum(tl.where(log_mass == NOTHING, 0.0, tl.exp(-log_mass)))
    SPAN: tl.constexpr = min(SLICE, 16384)
    for start in range(0, used, SPAN // COLS):
        part = start + tl.arange(0, SPAN // COLS)[:, None]
        place = row * SLICE + part * COLS + tl.arange(0, COLS)[None, :]
        shift = (tl.load(cells + row * CELLS + part, part < used, NOTHING) - top) * coldness
        scaled = tl.load(masses + place, part < used).to(tl.float32) * (tl.exp(shift) * (share * LIFT))
        tl.store(probabilities + place, scaled, part < used)
    if resumed:
        kept = tl.sum(tl.exp((old_top - top) * coldness + old_log_mass)) * share
        for start in range(0, width, 8192):
            k = start + tl.arange(0, 8192)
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
    SLICE: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`sums[row, split] += probabilities[row] @ weight[entries]`, each split taking a run of the slice."""
    listed = tl.minimum(tl.load(count) - first, SLICE)
    if listed <= 0:
        return
    split, splits = tl.program_id(2), tl.num_programs(2)
    slot, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLS + tl.arange(0, COLS)
    k, inside, steps = tl.arange(0, STEP), channel[None, :] < dim, tl.cdiv(listed, STEP)
    left = probabilities + tl.minimum(slot, rows - 1)[:, None] * SLICE + k[None, :]
    out, live = (
        sums + (slot[:, None] * splits + split) * dim + channel[None, :],
        (slot[:, None] < rows) & inside,
    )
    total = tl.load(out, live & (first > 0), 0.0)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        # Past the list's end, the probabilities of the last cell are zero.
        entry = tl.load(entries + first + tl.minimum(step * STEP + k, listed - 1))
        right = tl.load(weight + entry.to(tl.int64)[:, None] * dim + channel[None, :], inside, 0.0)
        total = tl.dot(tl.load(left + step * STEP), right, total)
    tl.store(out, total, live)


@kernel("vocab", "splits")
def close_rows(
    running: tl.tensor,
    settings: tl.tensor,
    podium: tl.tensor,
    entries: tl.tensor,
    sums: tl.tensor,
    vocab: tl.tensor,
    splits: tl.tensor,
    dim: tl.tensor,
    tokens: tl.tensor,
    argmaxes: tl.tensor,
    entropies: tl.tensor,
    soft_embeddings: tl.tensor,
) -> None:
    row, k = tl.program_id(0), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    argmax = tl.load(running + row * FACTS + _ARGMAX).to(tl.int32)
    ok = (tl.load(running + row * FACTS + LOG_MASS) > NOTHING) & is_valid(settings, row)
    if entries is not None:
        argmax = tl.load(entries + argmax, ok, 0)
    argmax = tl.where(ok, argmax, 0)
    tl.store(argmaxes + row, argmax)
    tl.store(tokens + row, tl.where(ok & (filters_of(settings, row)[0] != 1), winner(podium + row), argmax))
    entropy = tl.load(running + row * FACTS + _ENTROPY)
    tl.store(entropies + row, tl.where(ok, entropy, float("nan")))
    soft = tl.zeros((1024,), tl.float32)
    for split in range(splits):
        soft += tl.load(sums + (row * splits + split) * dim + k, k < dim)
    tl.store(soft_embeddings + row * dim + k, tl.where(ok, soft * (1 / LIFT), float("nan")), k < dim)
