"""An expert's activation times its routing weight, and its backward pass, which also makes it again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.support import on_device
from logitless.kernels.tiles import power_of_two


@triton.jit
def _curve(x: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its slope."""
    if NAME == "silu":
        share = tl.sigmoid(x)
        density = share * (1 - share)
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return x * share, share + x * density


@kernel()
def _activate(
    before: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    after: tl.tensor,
    before_gradient: tl.tensor,
    weight_gradient: tl.tensor,
    width: tl.tensor,
    NAME: tl.constexpr,
    GATED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One row. In the backward pass `after` comes in holding its own gradient."""
    row = tl.program_id(0).to(tl.int64)
    choice = tl.load(order + row)
    weight = tl.load(weights + choice).to(tl.float32)
    start = row * width * (2 if GATED else 1)
    total = tl.zeros((STEP,), tl.float32)
    for first in range(0, width, STEP):
        column = first + tl.arange(0, STEP)
        inside = column < width
        curve, slope = _curve(tl.load(before + start + column, inside, 0).to(tl.float32), NAME)
        linear = tl.load(before + start + width + column, inside, 0).to(tl.float32) if GATED else 1.0
        if before_gradient is not None:
            upstream = tl.load(after + row * width + column, inside, 0).to(tl.float32)
            total += upstream * curve * linear
            tl.store(before_gradient + start + column, upstream * weight * linear * slope, inside)
            if GATED:
                tl.store(before_gradient + start + width + column, upstream * weight * curve, inside)
        tl.store(after + row * width + column, curve * linear * weight, inside)
    if before_gradient is not None:
        tl.store(weight_gradient + choice, tl.sum(total))


def _launch(name: str, gated: bool, *tensors: Tensor | None, after: Tensor) -> None:
    rows, width = after.shape
    with on_device(after.device):
        step = min(power_of_two(width), 1024)
        _activate[(rows,)](
            *tensors[:3],
            after,
            *tensors[3:],
            width,
            NAME=name,
            GATED=gated,
            STEP=step,
            num_warps=max(step // 256, 1),
        )


def forward(before: Tensor, weights: Tensor, order: Tensor, name: str, gated: bool) -> Tensor:
    after = before.new_empty(len(before), before.shape[1] // (1 + gated))
    _launch(name, gated, before.contiguous(), weights.contiguous(), order, None, None, after=after)
    return after


def backward(
    upstream: Tensor, before: Tensor, weights: Tensor, order: Tensor, name: str, gated: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, in `upstream`'s memory, and the gradients of `before` and `weights`."""
    upstream, before, weights = upstream.contiguous(), before.contiguous(), weights.contiguous()
    gradients = torch.empty_like(before), torch.empty_like(weights)
    _launch(name, gated, before, weights, order, *gradients, after=upstream)
    return upstream, *gradients
