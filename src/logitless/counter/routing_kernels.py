"""Sorting the tokens' choices by expert, and summing each token's rows. Each is one launch."""

import torch
import triton.language as tl
from torch import Tensor

from logitless.counter.reference import Routing
from logitless.kernels.launch import kernel
from logitless.kernels.support import on_device
from logitless.kernels.tiles import ceil_div, power_of_two


@kernel("count", "top_k")
def _route(
    choices: tl.tensor,
    order: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    ends: tl.tensor,
    sound: tl.tensor,
    count: tl.tensor,
    top_k: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """A counting sort with one program an expert. A choice out of range goes to the nearest expert."""
    expert, last = tl.program_id(0), tl.num_programs(0) - 1
    earlier, strays = tl.zeros((STEP,), tl.int32), tl.zeros((STEP,), tl.int32)
    for first in range(0, count, STEP):
        place = first + tl.arange(0, STEP)
        choice = tl.load(choices + place, place < count, last)
        earlier += (tl.maximum(choice, 0) < expert).to(tl.int32)
        strays |= ((choice < 0) | (choice > last)).to(tl.int32)
    if expert == 0:
        tl.store(sound, 1 - tl.max(strays))
    end = tl.sum(earlier)
    for first in range(0, count, STEP):
        place = first + tl.arange(0, STEP)
        choice = tl.load(choices + place, place < count, 0)
        own = (place < count) & (tl.minimum(tl.maximum(choice, 0), last) == expert)
        row = end + tl.cumsum(own.to(tl.int32)) - 1
        tl.store(rows + place, row, own)
        tl.store(order + row, place, own)
        tl.store(tokens + row, place // top_k, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(ends + expert, end)


def route(choices: Tensor, experts: int) -> tuple[Routing, Tensor]:
    """The routing, and whether every choice was in range."""
    count, top_k = choices.numel(), choices.shape[1]
    shapes = (count,), (count,), choices.shape, (experts,), ()
    *parts, sound = (choices.new_empty(shape, dtype=torch.int32) for shape in shapes)
    with on_device(choices.device):
        _route[(experts,)](choices.contiguous(), *parts, sound, count, top_k, STEP=2048, num_warps=16)
    return Routing(*parts), sound


@kernel("top_k")
def _collect(
    by_row: tl.tensor,
    rows: tl.tensor,
    by_token: tl.tensor,
    top_k: tl.tensor,
    width: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    total = tl.zeros((STEP,), tl.float32)
    for choice in range(top_k):
        row = tl.load(rows + token * top_k + choice).to(tl.int64)
        total += tl.load(by_row + row * width + column, column < width, 0).to(tl.float32)
    tl.store(by_token + token * width + column, total, column < width)


def collect(by_row: Tensor, rows: Tensor) -> Tensor:
    (tokens, top_k), width = rows.shape, by_row.shape[1]
    by_token, step = by_row.new_empty(tokens, width), min(power_of_two(width), 2048)
    with on_device(by_row.device):
        _collect[tokens, ceil_div(width, step)](
            by_row.contiguous(), rows, by_token, top_k, width, STEP=step, num_warps=max(step // 512, 1)
        )
    return by_token
