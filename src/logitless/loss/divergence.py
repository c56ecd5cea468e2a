"""The divergence between a student's and a teacher's heads."""

import torch
from torch import Tensor

from logitless.head import check_tensor, checked_head
from logitless.loss import operation
from logitless.loss.arguments import checked_options, cooled
from logitless.loss.request import Operands


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    mask: Tensor | None = None,
    reduction: str = "none",
    workspace_mib: float | None = None,
) -> Tensor:
    """Each token's divergence between two heads over one vocabulary, without either one's logits.

    Args:
        hidden, weight, bias, logit_scale, softcap: the student, as in `linear_cross_entropy`.
        teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap: the teacher,
            which may have another width and dtype. It gets no gradient.
        beta: 0 for KL(teacher || student), 1 for KL(student || teacher), and between them
            `beta * KL(teacher || m) + (1 - beta) * KL(student || m)`, where the mixture `m` has a share
            `beta` of the teacher.
        temperature: divides both sides' logits. The result is not multiplied by its square.
        mask: the tokens that count; the others give zero.
        reduction: "none", or the faster "sum" or "mean" over the tokens that count.
        workspace_mib: a bound on memory beyond the inputs and their gradients.

    Returns:
        The divergence in nats, in float32. It is never negative.
    """
    hidden, head = checked_head(hidden, weight, bias, logit_scale, softcap)
    check_tensor("teacher_hidden", teacher_hidden, hidden.device)
    teacher_hidden, teacher = checked_head(
        teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap, prefix="teacher_"
    )
    shape = hidden.shape[:-1]
    if teacher_hidden.shape[:-1] != shape:
        raise ValueError(
            f"teacher_hidden must have hidden's {tuple(shape)} tokens, not {tuple(teacher_hidden.shape[:-1])}"
        )
    if teacher.vocab != head.vocab:
        raise ValueError(f"teacher_weight has {teacher.vocab} entries but weight has {head.vocab}")
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be between 0 and 1, not {beta}")
    if mask is None:
        labels = torch.zeros(shape, dtype=torch.int64, device=hidden.device)
    else:
        check_tensor("mask", mask, hidden.device)
        if mask.shape != shape:
            raise ValueError(f"mask must be {tuple(shape)} like hidden, not {tuple(mask.shape)}")
        labels = mask.bool().long() - 1

    head, teacher = cooled(head, temperature), cooled(teacher, temperature)
    operands = Operands(
        *(hidden.reshape(-1, head.dim), head.weight, head.bias, None, None, labels.reshape(-1), None),
        teacher_hidden.detach().reshape(-1, teacher.dim),
        teacher.weight.detach(),
        None if teacher.bias is None else teacher.bias.detach(),
    )
    of_teacher = {"beta": float(beta), "teacher_scale": teacher.scale, "teacher_softcap": teacher.softcap}
    (result,) = operation.run(
        operands, checked_options(head, -1, "dense", workspace_mib, reduction, **of_teacher)
    )
    return result.view(shape) if reduction == "none" else result
