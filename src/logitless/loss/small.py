"""A small, plain cross-entropy, whose time is all the host's.

This is the dense engine's one-block route without the job around it, which would take twice as long.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.replay import replayed
from logitless.loss import dense_kernels
from logitless.loss.dispatch import in_engine
from logitless.loss.job import NO_SECOND_DERIVATIVE, Asked, Tokens, Upstream
from logitless.loss.token_kernels import total

_ASKED = Asked()


class _Forward(NamedTuple):
    loss: Tensor
    divisor: Tensor
    stats: Tensor
    partial_lse: Tensor
    exps: Tensor | None


@replayed
def _forward(_: None, head: Head, tokens: Tokens, averaged: bool, recording: bool) -> _Forward:
    exps = dense_kernels.empty_block(head, tokens) if recording else None
    stats, partial_lse = dense_kernels.exponentiated(head, tokens, _ASKED, exps)
    return _Forward(*total(stats, averaged), stats, partial_lse, exps)


def _backward(
    head: Head, tokens: Tokens, kept: list[Tensor], grad: Tensor, needs: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    divisor, stats, partial_lse, exps = kept
    upstream = Upstream((grad / divisor).expand(stats.shape[0]))
    gradient = dense_kernels.finished(exps, partial_lse, head, tokens, _ASKED, stats, upstream)
    of_weight = gradient.of_entries("weight", tokens) if needs[1] else None
    of_bias = gradient.of_entries("bias", tokens).view(-1) if needs[2] else None
    return gradient.of_tokens("hidden", head) if needs[0] else None, of_weight, of_bias


class SmallLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        options: Any,
        recording: bool,
    ) -> Tensor:
        head = Head(weight, bias, options.scale, options.softcap)
        tokens, averaged = Tokens(hidden, labels, options.ignore_index), options.reduction == "mean"
        loss, *kept = in_engine(hidden.device, _forward, None, head, tokens, averaged, recording)
        ctx.save_for_backward(hidden, weight, bias, labels, *kept)
        ctx.options, ctx.spent = options, False
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        (hidden, weight, bias, labels, *kept), options = ctx.saved_tensors, ctx.options
        head = Head(weight, bias, options.scale, options.softcap)
        tokens = Tokens(hidden, labels, options.ignore_index)
        if ctx.spent:  # an earlier backward pass changed the block
            kept[1:] = in_engine(grad.device, _forward, None, head, tokens, False, True)[2:]
        ctx.spent = True
        return (
            *in_engine(grad.device, _backward, head, tokens, kept, grad, ctx.needs_input_grad),
            None,
            None,
            None,
        )
