"""Cross-entropy from hidden states."""

import math
from typing import Any

import torch
from torch import Tensor

from logitless.head import check_tensor, checked_head
from logitless.loss import operation, sharded
from logitless.loss.arguments import checked_options, labelled_operands
from logitless.loss.objective import CrossEntropy, smoothing_weights
from logitless.loss.request import Operands, Options


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    shift: int = 0,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    method: str = "auto",
    workspace_mib: float | None = None,
    group: Any = None,
) -> Tensor:
    """`F.cross_entropy(cap(F.linear(hidden, weight, bias) * logit_scale), labels)`, without the logits.

    Args:
        hidden: `[..., dim]`, in bfloat16, float16 or float32.
        weight: `[vocab, dim]`, in the same dtype unless autocast is on.
        labels: integers, shaped like `hidden` without its last axis.
        bias: `[vocab]`.
        logit_scale: multiplies the logits, after the bias.
        softcap: then bounds them, as `softcap * tanh(logits / softcap)`.
        ignore_index: the label of tokens that do not count.
        reduction: "mean", "sum" or "none". The mean of no tokens is 0, where PyTorch gives NaN.
        shift: position `i` predicts `labels[..., i + shift]`, so "none" gives `shift` fewer positions.
        label_smoothing: as in `F.cross_entropy`.
        z_loss: adds `z_loss * logsumexp(logits) ** 2` to each token that counts.
        class_weight: `[vocab]`, the `weight` of `F.cross_entropy`.
        low_rank: `(features [..., rank], up [vocab, rank])`, whose product is added to the head's.
        method: "dense", "screened" (bfloat16 only; it still turns dense where accuracy demands), or
            "auto" for the faster.
        workspace_mib: a bound on memory beyond the inputs and their gradients.
        group: a process group whose ranks hold the same tokens and consecutive rows of the vocabulary.
            A DTensor `weight` sharded on its rows brings its own.

    Returns:
        The loss, in float32.
    """
    features, up = low_rank or (None, None)
    shard, (weight, bias, up, class_weight) = sharded.local_rows(group, weight, bias, up, class_weight)
    hidden, head = checked_head(hidden, weight, bias, logit_scale, softcap)
    operands, layout = labelled_operands(hidden, head, labels, ignore_index, shift, features, up)
    if class_weight is not None:
        operands = operands._replace(class_weight=_checked_class_weight(class_weight, head.weight))
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be zero or more, not {z_loss}")
    options = checked_options(
        head,
        ignore_index,
        method,
        workspace_mib,
        reduction,
        label_smoothing=float(label_smoothing),
        z_loss=float(z_loss),
    )
    loss = operation.run(operands, options)[0] if shard is None else _over_ranks(shard, operands, options)
    return layout.restore(loss) if reduction == "none" else loss


def _checked_class_weight(class_weight: Tensor, weight: Tensor) -> Tensor:
    check_tensor("class_weight", class_weight, weight.device)
    if class_weight.shape != weight.shape[:1]:
        raise ValueError(f"class_weight must be [{len(weight)}] like weight, not {tuple(class_weight.shape)}")
    if class_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("class_weight is not differentiable; pass class_weight.detach()")
    return class_weight.float()


def _over_ranks(shard: sharded.Shard, operands: Operands, options: Options) -> Tensor:
    class_weight, labels = operands.class_weight, operands.labels
    entry_weights = smoothing_weights(operands.weight, class_weight, options.label_smoothing, shard.vocab)
    stats = sharded.statistics(shard, operands._replace(class_weight=entry_weights), options)
    # The objective reads only each token's class weight, and the sum of the smoothing's weights.
    if class_weight is not None:
        class_weight = sharded.label_weights(shard, class_weight, labels)
    if entry_weights is not None:
        entry_weights = shard.gather(entry_weights.sum(0, keepdim=True))
    objective = CrossEntropy(
        options.reduction, options.label_smoothing, options.z_loss, class_weight, entry_weights
    )
    return objective.results(stats, torch.arange(len(labels), device=labels.device))[0][0]
