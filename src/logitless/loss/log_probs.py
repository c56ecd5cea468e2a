"""Per-token log-probabilities from hidden states."""

from typing import Any

import torch
from torch import Tensor

from logitless.head import checked_head
from logitless.loss import operation, sharded
from logitless.loss.arguments import checked_options, cooled, labelled_operands
from logitless.loss.objective import RESULT_COLUMNS
from logitless.loss.reference import LogProbs

_LARGEST_VOCAB = 2**24  # ids pass through float32


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    ignore_index: int = -100,
    shift: int = 0,
    low_rank: tuple[Tensor, Tensor] | None = None,
    method: str = "auto",
    workspace_mib: float | None = None,
    group: Any = None,
) -> LogProbs:
    """Each label's log-probability under `softmax(logits / temperature)`, without the logits.

    The other arguments are those of `linear_cross_entropy`.

    Returns:
        `(log_probs, entropy, lse, argmax)`, shaped like `labels` less `shift` positions. The first three
        are float32 and differentiable; `entropy` is None unless asked for. An ignored token has zeros and
        an `argmax` of -1.
    """
    features, up = low_rank or (None, None)
    shard, (weight, bias, up) = sharded.local_rows(group, weight, bias, up)
    hidden, head = checked_head(hidden, weight, bias, logit_scale, softcap)
    if (shard or head).vocab > _LARGEST_VOCAB:
        raise ValueError(f"the vocabulary may have at most {_LARGEST_VOCAB} entries")
    head = cooled(head, temperature)
    operands, layout = labelled_operands(hidden, head, labels, ignore_index, shift, features, up)
    options = checked_options(
        head, ignore_index, method, workspace_mib, statistics=True, entropy=bool(entropy), argmax=True
    )
    if shard is None:
        nll, lse, entropies, _, argmax, _ = operation.run(operands, options)
    else:
        stats = sharded.statistics(shard, operands, options)
        nll, lse, entropies, _, argmax, _ = (stats[:, column].contiguous() for column in RESULT_COLUMNS)
    argmax = torch.where(operands.labels == ignore_index, -1, argmax.long())
    restore = layout.restore
    return LogProbs(restore(0 - nll), restore(entropies) if entropy else None, restore(lse), restore(argmax))
