"""Attention of a few rows over a static cache, with the norms, the rotation and the cache's update.

Tiles of keys are dealt to programs by position alone, so a row's result does not depend on how many rows
pass with it, and the work follows the real length.
"""

import torch
import triton.language as tl
from torch import Tensor

from logitless.decode.stack import tiles
from logitless.decode.stack.heads import WRITTEN, head_constants, turned_heads, write_tile
from logitless.decode.stack.layers import Attention, Cache
from logitless.decode.stack.overlap import AT_INPUTS, AT_START, AT_SUMS, prefetch, start_next, wait_for_inputs
from logitless.kernels.launch import kernel
from logitless.kernels.product import tanh
from logitless.kernels.replay import replayed
from logitless.kernels.softmax import LOWEST, NOTHING, advance, shifted_exp
from logitless.kernels.tiles import ceil_div

_AHEAD = tl.constexpr(2)  # tiles of keys that are fetched before the inputs are ready


@kernel("rows", "capacity", "window", "handover")
def attend_in_parts(
    queries: tl.tensor,
    query_stride: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    rotation: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    handover: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
    CAUSAL: tl.constexpr,
    ASIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WARPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Some queries of one key head, over every `parts`-th tile of its keys."""
    start_next(OVERLAP, handover == AT_START)
    query_tiles = tl.cdiv(rows * GROUP, QUERIES)
    head, first_query = (
        (tl.program_id(0) // query_tiles).to(tl.int64),
        tl.program_id(0) % query_tiles * QUERIES,
    )
    part, parts = tl.program_id(1), tl.num_programs(1)
    sequence = head // HEADS
    keys += head * capacity * WIDTH
    values += head * capacity * WIDTH
    length = tl.load(lengths + sequence).to(tl.int32)
    query = first_query + tl.arange(0, QUERIES)
    row, query_head = query // GROUP, head % HEADS * GROUP + query % GROUP
    positions = length + row
    end = length + (tl.minimum(rows, (first_query + QUERIES - 1) // GROUP + 1) if CAUSAL else rows)
    end = tl.minimum(end, capacity)
    shift = tl.maximum(capacity - rows - length, 0) if ASIDE else 0
    first_tile = tl.maximum(length + first_query // GROUP - window + 1, 0) // KEYS
    begin = (first_tile + (part + parts - first_tile % parts) % parts) * KEYS

    if OVERLAP:
        thread = tl.arange(0, 32 * WARPS)
        ahead = begin + thread * parts * KEYS
        size = tl.where(
            (thread < _AHEAD) & (first_query == 0), tl.minimum(end - ahead, KEYS) * (2 * WIDTH), 0
        )
        prefetch(keys + ahead * WIDTH, size)
        prefetch(values + ahead * WIDTH, size)
        if PAIRS > 0 and PAIRS % 2 == 0:
            size = tl.where((thread == 0) & (part == 0), (end - length) * (8 * PAIRS), 0)
            prefetch(rotation + length * (2 * PAIRS) + thread, size)
    wait_for_inputs(OVERLAP)
    start_next(OVERLAP, handover == AT_INPUTS)

    live, channel = row < rows, tl.arange(0, BLOCK)[None, :]
    slot = ((sequence * rows + row) * (HEADS * GROUP) + query_head) * parts + part
    if (begin >= end) & (parts > 1):
        tl.store(log_sums + slot, LOWEST, live)
        return
    starts = queries + (sequence * rows + row) * query_stride + query_head * WIDTH
    turned = turned_heads(
        starts,
        live & (positions < end),
        positions,
        rotation,
        query_weight,
        epsilon,
        offset,
        WIDTH,
        BLOCK,
        PAIRS,
    ).to(keys.dtype.element_ty)
    if new_keys is not None:
        # Programs that share a tile write the same values, so none waits for another.
        source = sequence * rows * stride + head % HEADS * WIDTH
        for first in tl.range(length // WRITTEN * WRITTEN, end, WRITTEN, num_stages=1):
            if first // KEYS % parts == part:
                write_tile(
                    new_keys + source, new_values + source, stride, keys, values, first, length, end, shift,
                    rotation, key_weight, epsilon, offset, WIDTH, BLOCK, PAIRS,
                )  # fmt: skip
        tl.debug_barrier()

    top = tl.full((QUERIES,), LOWEST, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, BLOCK), tl.float32)
    for first in range(begin, end, parts * KEYS):
        slots = first + tl.arange(0, KEYS)
        stored = tl.where(slots < length, slots, slots + shift) if ASIDE else slots
        at, inside = stored[:, None] * WIDTH + channel, (slots < end)[:, None] & (channel < WIDTH)
        key_tile, value_tile = tl.load(keys + at, inside, 0), tl.load(values + at, inside, 0)
        scores = tl.dot(turned, key_tile.T) * scale
        if softcap is not None:
            scores = softcap * tanh(scores / softcap)
        distance = positions[:, None] - slots[None, :]
        if CAUSAL:
            visible = (distance >= 0) & (distance < window)
        else:
            visible = (slots < end)[None, :] & (tl.abs(distance) < window)
        top, weights, fading = advance(tl.where(visible, scores, NOTHING), top)
        total = total * fading + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value_tile.dtype), value_tile, mixed * fading[:, None])

    start_next(OVERLAP, handover == AT_SUMS)
    total = tl.maximum(total, 1e-30)
    mixed *= (1 / total)[:, None]
    at, inside = slot[:, None] * WIDTH + channel, live[:, None] & (channel < WIDTH)
    if parts == 1:
        tl.store(out + at, mixed, inside)
    else:
        tl.store(partial + at, mixed, inside)
        tl.store(log_sums + slot, top + tl.log(total), live)


@kernel("parts")
def join_parts(
    partial: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    wait_for_inputs(OVERLAP)
    head, part, channel = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, BLOCK)
    slots = head * parts + part
    logs = tl.load(log_sums + slots, part < parts, NOTHING)
    inside = (part < parts)[:, None] & (channel < WIDTH)[None, :]
    mixed = tl.load(partial + slots[:, None] * WIDTH + channel[None, :], inside, 0)
    weights = shifted_exp(logs)[0]
    mixed = tl.where(weights[:, None] == 0, 0, mixed)  # a part with no keys wrote nothing
    tl.store(
        out + head * WIDTH + channel, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights), channel < WIDTH
    )


def attend(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    attention: Attention,
    cache: Cache,
    lengths: Tensor,
) -> Tensor:
    """Cache the keys and values of `[batch * rows, width]` products, if any, and give each query's mix."""
    (batch, heads, capacity, width), device = cache.keys.shape, queries.device
    count, query_heads = queries.shape[0], queries.shape[1] // width
    rows, group = count // batch, query_heads // heads
    tile = tiles.attention_tile(device, batch * heads, group, width, capacity, count)
    constants = head_constants(attention, cache)
    out = torch.empty(count, query_heads * width, dtype=cache.keys.dtype, device=device)
    partials = count * query_heads * tile.parts if tile.parts > 1 else 1
    partial = torch.empty(partials, width, dtype=torch.float32, device=device)
    log_sums = torch.empty(partials, dtype=torch.float32, device=device)
    attend_in_parts[batch * heads * ceil_div(rows * group, tile.queries), tile.parts](
        queries,
        queries.stride(0),
        keys,
        values,
        0 if keys is None else keys.stride(0),
        *cache,
        out,
        partial,
        log_sums,
        lengths,
        rows,
        capacity,
        attention.window or 2**30,
        attention.rotation,
        attention.query_norm and attention.query_norm.weight,
        *(attention.key_norm or (None, 0.0, 0.0)),
        attention.scale,
        attention.softcap,
        tile.handover,
        **constants,
        GROUP=group,
        CAUSAL=attention.causal,
        ASIDE=attention.aside,
        QUERIES=tile.queries,
        KEYS=tile.keys,
        WARPS=tiles.WARPS,
        num_warps=tiles.WARPS,
        num_stages=tile.stages,
        launch_pdl=constants["OVERLAP"],
    )
    if tile.parts > 1:
        join_parts[(count * query_heads,)](
            partial,
            log_sums,
            out,
            tile.parts,
            WIDTH=width,
            BLOCK=constants["BLOCK"],
            PARTS=tiles.MOST_PARTS,
            num_warps=2,
            OVERLAP=constants["OVERLAP"],
            launch_pdl=constants["OVERLAP"],
        )
    return out


@replayed
def attend_only(cache: Cache, queries: Tensor, attention: Attention, lengths: Tensor) -> Tensor:
    """For contiguous `[batch, rows, heads, width]` queries, whose rows the cache holds."""
    return attend(queries.flatten(2).flatten(0, 1), None, None, attention, cache, lengths)
