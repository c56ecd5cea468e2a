"""What each benchmark computes. Every contender turns the same inputs into the same scalar."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.bench import peers
from logitless.bench.heads import Sample
from logitless.bench.peers import Peers, Scalar
from logitless.loss import linear_cross_entropy, linear_divergence, linear_log_probs, reference


class Task(NamedTuple):
    ours: Scalar
    share: Callable[[Sample, slice], Tensor]  # of the result, from some of the tokens, by the reference
    peers: Peers  # each raises ImportError or `Unfit` if it cannot run
    forward_products: int = 1


def _with_stock(task: Task) -> Task:
    def stock(sample: Sample) -> Tensor:
        return task.share(sample, slice(None))

    return task._replace(
        peers={"stock": lambda: stock, "compile": lambda: peers.compiled(stock), **task.peers}
    )


def loss(sample: Sample, softcap: float | None, **options: Any) -> Task:
    """The mean cross-entropy."""
    count = max(1, int((sample.labels != -100).sum()))

    def share(x: Sample, span: slice) -> Tensor:
        arguments = (x.hidden[span], x.weight, x.labels[span])
        return reference.cross_entropy(*arguments, bias=x.bias, softcap=softcap, reduction="sum") / count

    def ours(x: Sample) -> Tensor:
        return linear_cross_entropy(*x[:3], bias=x.bias, softcap=softcap, **options)

    return Task(ours, share, peers.of_loss(sample, softcap))


def log_probs(sample: Sample, softcap: float | None, entropy_weight: float | None, **options: Any) -> Task:
    """Log-probabilities and entropies under random per-token weights.

    At weight 0 entropy is only read, and at None it is not computed.
    """
    entropy = entropy_weight is not None
    generator = torch.Generator(sample.labels.device).manual_seed(0)
    weights = torch.randn(2, len(sample.labels), generator=generator, device=sample.labels.device)
    of_log_probs, of_entropy = weights[0], weights[1] * (entropy_weight or 0)

    def weighted(results: Any, span: Any) -> Tensor:
        total = results[0] @ of_log_probs[span].to(results[0].dtype)
        return total + results[1] @ of_entropy[span].to(total.dtype) if entropy_weight else total

    def share(x: Sample, span: slice) -> Tensor:
        arguments = (x.hidden[span], x.weight, x.labels[span])
        return weighted(reference.log_probs(*arguments, bias=x.bias, softcap=softcap, entropy=entropy), span)

    def ours(x: Sample) -> Tensor:
        return weighted(
            linear_log_probs(*x[:3], bias=x.bias, softcap=softcap, entropy=entropy, **options), slice(None)
        )

    return _with_stock(Task(ours, share, peers.of_log_probs(sample, softcap, entropy, weighted)))


def divergence(sample: Sample, softcap: float | None, beta: float, reduction: str, **options: Any) -> Task:
    """The mean divergence from a teacher of the same shape, whose hidden states are a little different."""
    generator = torch.Generator(sample.labels.device).manual_seed(0)
    noise = torch.randn(sample.hidden.shape, generator=generator, device=sample.labels.device)
    teacher_hidden = (sample.hidden * (1.1 + 0.3 * noise)).to(sample.hidden.dtype)
    teacher = sample._replace(hidden=teacher_hidden, weight=sample.weight.clone())
    shared: dict[str, Any] = {"beta": beta, "softcap": softcap, "teacher_softcap": softcap}

    def share(x: Sample, span: slice) -> Tensor:
        other = teacher.to(x.hidden.device, x.hidden.dtype)
        arguments = (x.hidden[span], x.weight, other.hidden[span], other.weight)
        return reference.divergence(*arguments, bias=x.bias, teacher_bias=other.bias, **shared).sum() / len(
            x.hidden
        )

    def ours(x: Sample) -> Tensor:
        biases: dict[str, Any] = {"bias": x.bias, "teacher_bias": teacher.bias}
        return linear_divergence(
            x.hidden,
            x.weight,
            teacher.hidden,
            teacher.weight,
            reduction=reduction,
            **biases,
            **shared,
            **options,
        ).mean()

    return _with_stock(Task(ours, share, peers.of_divergence(teacher, softcap, beta), forward_products=2))
