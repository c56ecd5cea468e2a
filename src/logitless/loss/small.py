"""A small, plain cross-entropy, whose time is all the host's.

This is the dense engine's one-block route without the job around it, which would take twice as long.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.replay import replayed
from logitless.loss import dense_kernels, small_kernels
from logitless.loss.blocks import LogitGradient
from logitless.loss.dispatch import in_engine
from logitless.loss.job import NO_SECOND_DERIVATIVE, Asked, Gradients, Needs, Tokens, Upstream

_ASKED = Asked()
# Multiply-adds in a product, from which cuBLAS saves the device more time than it costs the host.
_WORTH_CUBLAS = 2**36


class Kept(NamedTuple):
    share: Tensor
    stats: Tensor
    partial_lse: Tensor
    exps: Tensor | None
    loss: Tensor | None = None


@replayed
def forward(_: None, head: Head, tokens: Tokens, averaged: bool, recording: bool) -> Kept:
    exps = dense_kernels.empty_block(head, tokens) if recording else None
    stats, partial_lse = dense_kernels.exponentiated(head, tokens, _ASKED, exps)
    loss, share = small_kernels.total(stats, averaged)
    return Kept(share, stats, partial_lse, exps, loss)


def backward(head: Head, tokens: Tokens, kept: Kept, grad: Tensor, needs: Needs) -> Gradients:
    """Changes `kept.exps`."""
    count = max(tokens.labels.shape[0], 128)
    if head.bias is None and count <= 4096 and count * head.weight.numel() < _WORTH_CUBLAS:
        return _in_triton(None, head, tokens, kept, grad, needs)
    gradient = _finished(head, tokens, kept, grad)
    return Gradients(
        gradient.of_tokens("hidden", head) if needs.hidden else None,
        gradient.of_entries("weight", tokens) if needs.weight else None,
        gradient.of_entries("bias", tokens).view(-1) if needs.bias else None,
    )


def _finished(head: Head, tokens: Tokens, kept: Kept, grad: Tensor) -> LogitGradient:
    assert kept.exps is not None
    each = torch.empty_like(kept.share)
    dense_kernels.rescale(kept.share, grad, each)
    upstream = Upstream(each.expand(tokens.labels.shape))
    return dense_kernels.finished(kept.exps, kept.partial_lse, head, tokens, _ASKED, kept.stats, upstream)


@replayed
def _in_triton(_: None, head: Head, tokens: Tokens, kept: Kept, grad: Tensor, needs: Needs) -> Gradients:
    _block, factors, scaled_hidden = _finished(head, tokens, kept, grad)
    assert kept.exps is not None and factors is not None and scaled_hidden is not None
    return Gradients(
        small_kernels.hidden_gradient(kept.exps, factors, head.weight) if needs.hidden else None,
        small_kernels.weight_gradient(kept.exps, scaled_hidden, head.vocab) if needs.weight else None,
    )


class SmallLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        options: Any,
        needs: Needs,
    ) -> Tensor | None:
        head, tokens = Head(weight, bias, *options[:2]), Tokens(hidden, labels, options.ignore_index)
        kept = forward(None, head, tokens, options.reduction == "mean", any(needs))
        ctx.save_for_backward(hidden, weight, bias, labels, *kept[:-1])
        ctx.options, ctx.needs, ctx.spent = options, needs, False
        return kept.loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        (hidden, weight, bias, labels, *saved), options = ctx.saved_tensors, ctx.options
        head, tokens = Head(weight, bias, *options[:2]), Tokens(hidden, labels, options.ignore_index)
        kept = forward(None, head, tokens, options.reduction == "mean", True) if ctx.spent else Kept(*saved)
        ctx.spent = True
        return *in_engine(grad.device, backward, head, tokens, kept, grad, ctx.needs)[:3], None, None, None
