"""The low-bit pass over a canvas. A cell is one row's share of one tile of entries.

Each cell keeps its best coded logit, its mass, and a bound on its coding error. Each entry keeps four bits:
how many rungs it lies below its cell's best.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.product import LOG2E, operand, tanh
from logitless.kernels.quantize import nearest
from logitless.kernels.softmax import LOWEST, NOTHING
from logitless.kernels.tiles import tiles_for
from logitless.sampling.draw_kernels import nan_first
from logitless.sampling.gumbel_kernels import TILE
from logitless.sampling.layout import Codes
from logitless.sampling.packed.codes import (
    ERROR,
    PLANE,
    RAW,
    SIZE,
    Coded,
    coded_value,
    fourth_plane,
    radius_of,
    with_lane,
)
from logitless.sampling.settings import coldness_of

RUNG = tl.constexpr(1.5)  # in nats; an entry is within half a rung of its number, or below the last
SCREEN = {"PER_STEP": 2, "num_warps": 4, "num_stages": 3}


class Cells(NamedTuple):
    facts: Tensor  # [3, rows, tiles]: best logit with its lane, mass relative to that, and radius
    rungs: Tensor  # [tiles, rows, TILE / 2] bytes


@triton.jit
def _plane(codes: tl.tensor, index: tl.tensor, DESCRIBED: tl.constexpr) -> tl.tensor:
    if DESCRIBED:
        plane = codes.load([index * TILE, 0])
    else:
        within = tl.arange(0, TILE)[:, None] * PLANE + tl.arange(0, PLANE)[None, :]
        plane = tl.load(codes + index.to(tl.int64) * (TILE * PLANE) + within)
    return plane


@triton.jit
def _quick_tanh(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Within 2**-11."""
    if PTX:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = tanh(x)
    return result


@kernel("rows", "vocab", "blocks", "units")
def _screen_canvas(
    facts: tl.tensor,
    codes: tl.tensor,
    hidden_codes: tl.tensor,
    hidden_facts: tl.tensor,
    settings: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    blocks: tl.tensor,
    units: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    cells: tl.tensor,
    rungs: tl.tensor,
    PLANES: tl.constexpr,
    PER_STEP: tl.constexpr,
    DESCRIBED: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    tile, block, tiles = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.cdiv(vocab, TILE)
    left, right = block * units * 4, tile * units * PLANES
    total = tl.zeros((TILE, TILE), tl.int32)
    if PLANES == 4:
        for start in range(0, units * 4, PER_STEP):
            for plane in tl.static_range(PER_STEP):
                ours, theirs = (
                    _plane(hidden_codes, left + start + plane, DESCRIBED),
                    _plane(codes, right + start + plane, DESCRIBED),
                )
                total = tl.dot(ours, theirs.T, total, out_dtype=tl.int32)
    else:
        for unit in range(units):
            first = _plane(codes, right + unit * 3, DESCRIBED)
            second = _plane(codes, right + unit * 3 + 1, DESCRIBED)
            third = _plane(codes, right + unit * 3 + 2, DESCRIBED)
            planes = first, second, third, fourth_plane(first, second, third, PTX)
            for plane in tl.static_range(4):
                ours = _plane(hidden_codes, left + unit * 4 + plane, DESCRIBED)
                total = tl.dot(ours, planes[plane].T, total, out_dtype=tl.int32)

    slot, lane = block * TILE + tl.arange(0, TILE), tl.arange(0, TILE)
    row, entry, padded = tl.minimum(slot, rows - 1), tile * TILE + lane, tiles * TILE
    logits = coded_value(total.to(tl.float32), hidden_facts + row, blocks * TILE, facts + entry, padded)
    if bias is not None:
        logits += tl.load(bias + entry, entry < vocab, 0.0).to(tl.float32)[None, :]
    radius = tl.abs(scale) * radius_of(
        tl.max(nan_first(tl.load(facts + padded * ERROR + entry))),
        tl.max(nan_first(tl.load(facts + padded * SIZE + entry))),
        tl.max(nan_first(tl.load(facts + padded * RAW + entry))),
        hidden_facts + row,
        blocks * TILE,
    )
    if softcap is not None:  # a cap never stretches a distance
        logits, radius = softcap * _quick_tanh(logits * (scale / softcap), PTX), radius + softcap * 2**-10
    else:
        logits *= scale
    logits = tl.where(entry[None, :] < vocab, logits, NOTHING)
    best = tl.max(with_lane(tl.maximum(logits, LOWEST), lane[None, :]), 1)
    coldness = coldness_of(settings, row)
    below = (best[:, None] - logits) * (coldness * LOG2E)[:, None]
    cell, live = cells + slot * tiles + tile, slot < rows
    tl.store(cell, best, live)
    tl.store(cell + rows * tiles, tl.sum(tl.exp2(-below), 1), live)
    tl.store(cell + 2 * rows * tiles, radius + tl.abs(best) * 2**-15, live)
    rung = nearest(tl.minimum(tl.maximum(below * (1 / (LOG2E * RUNG)), 0.0), 15.0))
    pairs = tl.sum(tl.reshape(rung << (lane[None, :] % 2 * 4), (TILE, TILE // 2, 2)), 2)
    out = rungs + (tile.to(tl.int64) * rows + slot[:, None]) * (TILE // 2) + tl.arange(0, TILE // 2)[None, :]
    tl.store(out, pairs.to(tl.uint8), live[:, None])


def screen(head: Head, packed: Codes, coded: Coded, settings: Tensor, room: Tensor) -> Cells:
    """The rungs go in `room`, which has half a byte for each row and entry."""
    (blocks, units), tiles, rows = coded.codes.shape[:2], len(packed.codes), len(settings)
    shapes = tiles_for(room.device)
    cells = Cells(settings.new_empty(3, rows, tiles), room.view(torch.uint8))
    operands = (
        operand(x.view(-1, PLANE.value), TILE.value, PLANE.value, shapes.copy_engine)
        for x in (packed.codes, coded.codes)
    )
    planes_a_stage = 2 * SCREEN["PER_STEP"] if packed.planes == 4 else 8
    _screen_canvas[(tiles * blocks,)](
        *(
            packed.facts,
            *operands,
            coded.facts,
            settings,
            rows,
            head.vocab,
            blocks,
            units,
            *head[1:4],
            *cells,
        ),
        PLANES=packed.planes,
        DESCRIBED=shapes.copy_engine,
        PTX=shapes.ptx,
        **SCREEN
        | {"num_stages": shapes.stages(planes_a_stage * TILE.value * PLANE.value, SCREEN["num_stages"])},
    )
    return cells
