"""What the kernels compute, in plain PyTorch. It is also the portable path."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from logitless.counter.codes import MAX_SCALE, MIN_SCALE, State, decode, encode, pack, row_blocks, unpack
from logitless.kernels.hashing import MASK, scramble
from logitless.kernels.tiles import ceil_div

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "gelu": gelu}
# One hash serves four weights as a multiplicative generator's seed. An odd factor keeps each draw uniform.
MULTIPLIER = 0x915F77F5


class Rule(NamedTuple):
    lr: float | Tensor  # in the weights' own units; a tensor lets a CUDA graph follow a schedule
    scale_lr: float
    beta: float
    eps: float
    bias_correction: bool = False

    @property
    def decay(self) -> float:
        """After `j` updates the moment is divided by `1 - exp(-decay * j)`."""
        return -math.log(self.beta) if self.bias_correction and self.beta else 100.0


def step(state: State, gradient: Tensor, rule: Rule, draws: Tensor) -> State:
    """The next state, rounding with the given uniform `draws` in [0, 1]."""
    ticks, gradient = state.ticks, gradient.float()
    value, counter = (x.float() for x in decode(unpack(state.codes, state.width), ticks))

    moment = rule.beta * state.moment + (1 - rule.beta) * gradient.square().mean(-1)
    scale = state.scale - rule.scale_lr * (gradient * value).sum(-1) / state.width**0.5
    scale = scale.clamp(MIN_SCALE, MAX_SCALE)
    corrected = moment / -torch.expm1(-rule.decay * (state.steps.float() + 1))
    rate = rule.lr * ticks / (corrected.sqrt().clamp(min=rule.eps) * scale)

    exact = counter.mul_((state.scale / scale)[..., None]).sub_(gradient * rate[..., None])
    rounded = exact.floor()
    rounded += exact.sub_(rounded).gt_(draws)
    rounded.add_(value, alpha=ticks).clamp_(1 - 2 * ticks, 2 * ticks - 1).sub_(value, alpha=ticks)
    carry = (rounded / ticks).trunc_()
    codes = pack(encode(value.add_(carry), rounded.sub_(carry, alpha=ticks), ticks).int(), ticks)
    return state._replace(codes=codes, scale=scale, moment=moment, steps=state.steps + 1)


def draws_for(state: State, first_row: int = 0) -> Tensor:
    """The uniform numbers of each row's next update: a hash of stream, row, step and column."""
    device, steps = state.steps.device, state.steps.long()
    rows = torch.arange(first_row, first_row + steps.numel(), device=device).view_as(steps)
    key = scramble(scramble(scramble(state.stream.long()) + rows) + steps)
    bits = [scramble(key[..., None] + torch.arange(ceil_div(state.width, 4), device=device))]
    for _ in range(3):
        bits.append(bits[-1] * (MULTIPLIER - 2**32) & MASK)  # the same modulo 2^32, without overflow
    return torch.stack([x.float().mul_(2.0**-32) for x in bits], -1).flatten(-2)[..., : state.width]


def update(state: State, gradient: Tensor, rule: Rule, skip: Tensor | None, faults: Tensor) -> None:
    gradient, wanted = gradient.flatten(0, -2), skip is None or skip == 0
    for rows, old in state.blocks():
        part = gradient[rows].float()
        new = step(old, part, rule, draws_for(old, rows.start))
        finite = new.moment.isfinite()
        faults += (~finite & wanted).sum()
        taken = finite & wanted & (torch.linalg.vector_norm(part, dim=1) > 0)
        old.codes.copy_(new.codes.where(taken[:, None], old.codes))
        old.scale.copy_(new.scale.where(taken, old.scale))
        old.moment.copy_(new.moment.where(taken, old.moment))
        old.steps.add_(taken)


def expand(codes: Tensor, scale: Tensor, ticks: int, dense: Tensor) -> None:
    width = dense.shape[-1]
    codes, scale, dense = codes.flatten(0, -2), scale.flatten(), dense.view(-1, width)
    for rows in row_blocks(len(scale), width):
        value, _ = decode(unpack(codes[rows], width), ticks)
        dense[rows].copy_(value).mul_(scale[rows, None].to(dense.dtype))


class Routing(NamedTuple):
    """Each token makes a row for each of its choices. The rows are sorted by expert."""

    order: Tensor  # each row's place among the flattened choices
    tokens: Tensor  # of each row
    rows: Tensor  # [tokens, choices]
    ends: Tensor  # where each expert's rows end

    def spread(self, by_token: Tensor) -> Tensor:
        return by_token.index_select(0, self.tokens)


def route(choices: Tensor, experts: int) -> Routing:
    chosen, order = choices.flatten().clamp(0, experts - 1).sort(stable=True)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    ends = torch.searchsorted(chosen, torch.arange(experts, device=order.device), right=True, out_int32=True)
    return Routing(order, order // choices.shape[1], rows.view(choices.shape), ends)


def activate(before: Tensor, name: str, gated: bool) -> Tensor:
    """A gated activation's input is its gate and then its linear half."""
    if not gated:
        return ACTIVATIONS[name](before)
    gate, linear = before.chunk(2, -1)
    return ACTIVATIONS[name](gate) * linear
