"""The mathematics of the losses, in plain PyTorch with the logits built whole.

In a 16-bit dtype these are what stock code computes; on float64 inputs they are the truth.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class LogProbs(NamedTuple):
    """Per token. An ignored token has zeros, and an `argmax` of -1."""

    log_probs: Tensor
    entropy: Tensor | None
    lse: Tensor
    argmax: Tensor


def logits(
    hidden: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    result = F.linear(hidden, weight, bias)
    if low_rank is not None:
        result = result + F.linear(*low_rank)
    if logit_scale != 1:
        result = result * logit_scale
    if softcap is not None:
        result = softcap * torch.tanh(result / softcap)
    result = result.to(torch.promote_types(result.dtype, torch.float32))
    return result if temperature == 1 else result / temperature


def _aligned(scores: Tensor, labels: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    return (scores[..., :-shift, :], labels[..., shift:].long()) if shift else (scores, labels.long())


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    shift: int = 0,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
    **head: Any,
) -> Tensor:
    scores, labels = _aligned(logits(hidden, weight, **head), labels, shift)
    scores, targets = scores.reshape(-1, len(weight)), labels.flatten()
    counted = targets != ignore_index
    if class_weight is not None:
        class_weight = class_weight.to(scores.dtype)
    losses = F.cross_entropy(
        scores,
        targets,
        class_weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    if z_loss:
        losses = losses + z_loss * scores.logsumexp(1).square() * counted
    if reduction == "none":
        return losses.view(labels.shape)
    if reduction == "sum":
        return losses.sum()
    count = counted.sum() if class_weight is None else (class_weight[targets * counted] * counted).sum()
    return losses.sum() / torch.where(count == 0, 1, count)


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    entropy: bool = False,
    ignore_index: int = -100,
    shift: int = 0,
    **head: Any,
) -> LogProbs:
    scores, labels = _aligned(logits(hidden, weight, **head), labels, shift)
    counted, every = labels != ignore_index, scores.log_softmax(-1)
    return LogProbs(
        torch.where(counted, every.gather(-1, (labels * counted)[..., None])[..., 0], 0),
        torch.where(counted, -_expectation(every, every), 0) if entropy else None,
        torch.where(counted, scores.logsumexp(-1), 0),
        torch.where(counted, scores.argmax(-1), -1),
    )


def divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    mask: Tensor | None = None,
    **head: Any,
) -> Tensor:
    student = logits(hidden, weight, temperature=temperature, **head).log_softmax(-1)
    teacher = logits(
        teacher_hidden,
        teacher_weight,
        bias=teacher_bias,
        logit_scale=teacher_logit_scale,
        softcap=teacher_softcap,
        temperature=temperature,
    )
    teacher = teacher.detach().log_softmax(-1)
    if beta == 0:
        result = _expectation(teacher, teacher - student)
    elif beta == 1:
        result = _expectation(student, student - teacher)
    else:
        mixture = torch.logaddexp(teacher + math.log(beta), student.clamp(min=-1e30) + math.log1p(-beta))
        result = beta * _expectation(teacher, teacher - mixture) + (1 - beta) * _expectation(
            student, student - mixture
        )
    return result if mask is None else torch.where(mask.bool(), result, 0)


def _expectation(log_p: Tensor, values: Tensor) -> Tensor:
    return (log_p.exp() * torch.where(log_p.isneginf(), 0, values)).sum(-1)
