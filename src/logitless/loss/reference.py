"""The mathematics of the loss, in plain PyTorch with the logits built whole."""

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(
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
) -> Tensor:
    """`linear_cross_entropy` as stock PyTorch computes it; on float64 inputs, the truth."""
    if shift:
        hidden, labels = hidden[..., :-shift, :], labels[..., shift:]
    logits = F.linear(hidden, weight, bias)
    if logit_scale != 1:
        logits = logits * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).reshape(-1, len(weight))
    targets = labels.flatten().long()
    valid = targets != ignore_index
    if class_weight is not None:
        class_weight = class_weight.to(logits.dtype)
    losses = F.cross_entropy(
        logits,
        targets,
        class_weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    if z_loss:
        losses = losses + z_loss * logits.logsumexp(1).square() * valid
    if reduction == "none":
        return losses.view(labels.shape)
    if reduction == "sum":
        return losses.sum()
    count = valid.sum() if class_weight is None else (class_weight[targets * valid] * valid).sum()
    return losses.sum() / torch.where(count == 0, 1, count)
