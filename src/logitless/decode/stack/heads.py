"""Normalizing and rotating heads, and writing them to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from logitless.decode.stack import tiles
from logitless.decode.stack.layers import Attention, Cache
from logitless.decode.stack.overlap import start_next, wait_for_inputs
from logitless.decode.stack.rowwise import inverse_rms
from logitless.kernels.launch import kernel
from logitless.kernels.tiles import ceil_div, power_of_two

WRITTEN = tl.constexpr(16)  # positions written at a time


@triton.jit
def _in_fours(pointers: tl.tensor) -> tl.tensor:
    """One vector width for every dtype gives one layout, so that no load waits for another's conversion."""
    return tl.max_contiguous(pointers, (1, 4))


@triton.jit
def turned_heads(
    starts: tl.tensor,
    live: tl.tensor,
    positions: tl.tensor,
    rotation: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """The heads that begin at `starts`, normalized and rotated."""
    channel = tl.arange(0, BLOCK)[None, :]
    inside = live[:, None] & (channel < WIDTH)
    heads = tl.load(_in_fours(starts[:, None] + channel), inside, 0).to(tl.float32)
    if PAIRS > 0:
        turning = live[:, None] & (channel < 2 * PAIRS)
        partner = (channel + PAIRS) % (2 * PAIRS)
        partners = tl.load(_in_fours(starts[:, None] + partner), turning, 0).to(tl.float32)
        angles = rotation + positions[:, None] * (2 * PAIRS) + channel % PAIRS
        cosines, sines = tl.load(angles, turning, 1), tl.load(angles + PAIRS, turning, 0)
    if weight is not None:
        weights = weight + tl.zeros_like(positions)[:, None]
        scales = tl.load(_in_fours(weights + channel), inside, 0).to(tl.float32) + offset
        if PAIRS > 0:
            partners *= tl.load(_in_fours(weights + partner), turning, 0).to(tl.float32) + offset
        factor = inverse_rms(heads, epsilon, WIDTH)
        heads *= scales
    if PAIRS > 0:
        heads = heads * cosines + tl.where(channel < PAIRS, -partners, partners) * sines
    if weight is not None:
        heads *= factor
    return heads


@triton.jit
def write_tile(
    new_keys: tl.tensor,
    new_values: tl.tensor,
    stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    end: tl.tensor,
    shift: tl.tensor,
    rotation: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Cache one head's new rows, which begin at `length`, at some positions from `first` on, plus `shift`."""
    positions, channel = first + tl.arange(0, WRITTEN), tl.arange(0, BLOCK)[None, :]
    live, source = (positions >= length) & (positions < end), (positions - length).to(tl.int64) * stride
    inside, at = live[:, None] & (channel < WIDTH), (positions + shift)[:, None] * WIDTH + channel
    plain = tl.load(_in_fours(new_values + source[:, None] + channel), inside)
    turned = turned_heads(
        new_keys + source, live, positions, rotation, weight, epsilon, offset, WIDTH, BLOCK, PAIRS
    )
    tl.store(_in_fours(keys + at), turned, inside)
    tl.store(_in_fours(values + at), plain, inside)


@kernel("rows", "capacity")
def write_rows(
    new_keys: tl.tensor,
    new_values: tl.tensor,
    stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    rotation: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    wait_for_inputs(OVERLAP)
    head = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + head // HEADS).to(tl.int32)
    source, cached = head // HEADS * rows * stride + head % HEADS * WIDTH, head * capacity * WIDTH
    first, end = length + tl.program_id(1) * WRITTEN, tl.minimum(length + rows, capacity)
    write_tile(
        new_keys + source, new_values + source, stride, keys + cached, values + cached, first, length, end, 0,
        rotation, weight, epsilon, offset, WIDTH, BLOCK, PAIRS,
    )  # fmt: skip


def head_constants(attention: Attention, cache: Cache) -> dict[str, int]:
    _, heads, _, width = cache.keys.shape
    return {
        "HEADS": heads,
        "WIDTH": width,
        "BLOCK": max(16, power_of_two(width)),
        "PAIRS": 0 if attention.rotation is None else attention.rotation.shape[2],
        "OVERLAP": tiles.overlaps(cache.keys.device),
    }


def remember(keys: Tensor, values: Tensor, attention: Attention, cache: Cache, lengths: Tensor) -> None:
    """Cache `[batch * rows, width]` keys and values from each length on, as far as the capacity."""
    batch, heads, capacity, _ = cache.keys.shape
    rows, constants = len(keys) // batch, head_constants(attention, cache)
    write_rows[batch * heads, ceil_div(rows, WRITTEN.value)](
        keys,
        values,
        keys.stride(0),
        *cache,
        lengths,
        rows,
        capacity,
        attention.rotation,
        *(attention.key_norm or (None, 0.0, 0.0)),
        **constants,
        launch_pdl=constants["OVERLAP"],
    )
