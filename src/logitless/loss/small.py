"""A small loss with few options, whose time is all the host's.

This is the dense engine's one-block route without the job around it, as one plan for each pass.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.replay import replayed
from logitless.loss import dense_kernels, small_kernels
from logitless.loss.blocks import LogitGradient
from logitless.loss.job import Asked, Gradients, Needs, Tokens, Upstream
from logitless.loss.objective import Statistics
from logitless.loss.request import Operands, Options, PullBack

# Multiply-adds in a product, from which cuBLAS saves the device more time than it costs the host.
_WORTH_CUBLAS = 2**36


class _Kept(NamedTuple):
    stats: Tensor
    partial_lse: Tensor
    exps: Any  # None if no gradient is needed
    share: Tensor | None  # of each token in a sum or a mean


class _Evaluated(NamedTuple):
    results: small_kernels.Results
    kept: _Kept


def evaluate(needs: Needs, given: Operands, options: Options) -> tuple[list[Tensor], PullBack]:
    results, kept = _forward(None, *given[:3], given.labels, options, any(needs))
    wanted = list(results) if options.statistics else [results.nll]
    return wanted, partial(_backward, needs, options, kept)


def _parts(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, options: Options
) -> tuple[Head, Tokens, Asked]:
    head = Head(weight, bias, options.scale, options.softcap)
    return head, Tokens(hidden, labels, options.ignore_index), Asked(None, options.entropy, options.argmax)


@replayed
def _forward(
    _: None,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    options: Options,
    recording: bool,
) -> _Evaluated:
    head, tokens, asked = _parts(hidden, weight, bias, labels, options)
    exps = dense_kernels.empty_block(head, tokens) if recording else None
    stats, partial_lse = dense_kernels.exponentiated(head, tokens, asked, exps)
    results, share = small_kernels.results(stats, options.reduction)
    return _Evaluated(results, _Kept(stats, partial_lse, exps, share))


def _backward(needs: Needs, options: Options, kept: _Kept, given: Operands, grads: list[Any]) -> Gradients:
    upstream, operands = Upstream(grads[0]), (*given[:3], given.labels, options)
    if options.statistics:
        upstream = Statistics(None, options.entropy).upstream(kept.stats, given.labels, grads)
    count = max(given.labels.shape[0], 128)
    if given.bias is None and count <= 4096 and count * given.weight.numel() < _WORTH_CUBLAS:
        return _in_triton(None, needs, kept, upstream, *operands)
    head, tokens, asked = _parts(*operands)
    gradient = _finished(kept, upstream, head, tokens, asked)
    return Gradients(
        gradient.of_tokens("hidden", head) if needs.hidden else None,
        gradient.of_entries("weight", tokens) if needs.weight else None,
        gradient.of_entries("bias", tokens) if needs.bias else None,
    )


def _finished(kept: _Kept, upstream: Upstream, head: Head, tokens: Tokens, asked: Asked) -> LogitGradient:
    if kept.share is not None:
        each = torch.empty_like(kept.share)
        dense_kernels.rescale(kept.share, upstream.nll, each)
        upstream = Upstream(each.expand(tokens.labels.shape))
    return dense_kernels.finished(kept.exps, kept.partial_lse, head, tokens, asked, kept.stats, upstream)


@replayed
def _in_triton(_: None, needs: Needs, kept: _Kept, upstream: Upstream, *operands: Any) -> Gradients:
    head, tokens, asked = _parts(*operands)
    factors, scaled_hidden = _finished(kept, upstream, head, tokens, asked)[1:]
    rows = tokens.hidden if scaled_hidden is None else scaled_hidden
    return Gradients(
        small_kernels.hidden_gradient(kept.exps, factors, head.weight) if needs.hidden else None,
        small_kernels.weight_gradient(kept.exps, rows, head.vocab) if needs.weight else None,
    )
