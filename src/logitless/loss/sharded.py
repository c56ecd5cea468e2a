"""A vocabulary sharded over ranks that all hold the same tokens.

Each rank runs the dense engine on its own rows. The ranks exchange per-token statistics going forward
and sum the hidden gradient going back; autograd takes the combination back to each rank's engine.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from logitless.head import is_dtensor
from logitless.loss import operation
from logitless.loss.dispatch import check_labels
from logitless.loss.job import ARGMAX, COUNTED, ENTROPY, LOGIT_SUM, LSE, NLL, STAT_COLUMNS
from logitless.loss.request import Operands, Options


class Shard(NamedTuple):
    group: Any
    starts: list[int]  # each rank's first entry, and then the vocabulary's size

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    @property
    def vocab(self) -> int:
        return self.starts[-1]

    def gather(self, mine: Tensor) -> Tensor:
        """Every rank's tensor, stacked. Gradients reach this rank's."""
        parts = [torch.empty_like(mine) for _ in self.starts[1:]]
        dist.all_gather(parts, mine.detach().contiguous(), self.group)
        parts[self.rank] = mine
        return torch.stack(parts)


def local_rows(group: Any, weight: Tensor, *others: Tensor | None) -> tuple[Shard | None, list[Any]]:
    """This rank's place in the vocabulary, and its rows of `weight` and of `others` that follow it."""
    tensors = [weight, *others]
    if is_dtensor(weight):
        mesh = weight.device_mesh  # type: ignore[attr-defined]
        for tensor in filter(is_dtensor, tensors):
            if tensor.device_mesh != mesh or mesh.ndim != 1 or not tensor.placements[0].is_shard(0):  # type: ignore[union-attr]
                raise TypeError(
                    "a DTensor must be sharded on dimension 0 of the weight's one-dimensional mesh"
                )
        group, tensors = mesh.get_group(), [x.to_local() if is_dtensor(x) else x for x in tensors]  # type: ignore[union-attr]
    if group is None:
        return None, tensors
    rows = torch.tensor(tensors[0].shape[:1], device=weight.device)  # type: ignore[union-attr]
    sizes = Shard(group, [0] * (dist.get_world_size(group) + 1)).gather(rows)[:, 0]
    if not sizes.all():
        raise ValueError(f"every rank needs at least one row of weight, but they have {sizes.tolist()}")
    return Shard(group, [0, *sizes.cumsum(0).tolist()]), tensors


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=ctx.group)
        return total.to(grad.dtype), None


def statistics(shard: Shard, operands: Operands, options: Options) -> Tensor:
    """The whole vocabulary's table of statistics, differentiable."""
    labels = operands.labels
    check_labels(labels, options.ignore_index, shard.vocab)
    counted, starts = labels != options.ignore_index, labels.new_tensor(shard.starts)
    owned = (labels >= starts[:-1, None]) & (labels < starts[1:, None])  # [ranks, tokens]
    # Where another rank has the label, any local entry serves: only the log-sum-exp is used.
    local_labels = torch.where(counted, (labels - shard.starts[shard.rank]) * owned[shard.rank], -1)
    hidden, features = _SumGradient.apply(operands.hidden, shard.group), operands.features
    if features is not None:
        features = _SumGradient.apply(features, shard.group)
    bias = operands.bias
    if bias is not None:  # a rank whose entries are all masked still needs a finite log-sum-exp
        bias = bias.float().masked_fill(bias.isneginf(), -1e5 / (abs(options.scale) or 1))
    local = operation.run(
        operands._replace(hidden=hidden, bias=bias, features=features, labels=local_labels),
        options._replace(statistics=True, reduction="none", ignore_index=-1, method="dense"),
    )
    nll, lse, entropy, logit_sum, argmax, top = shard.gather(torch.stack(local)).unbind(1)

    columns = [torch.zeros_like(nll[0])] * STAT_COLUMNS
    odds = lse.masked_fill(owned, -1e30).logsumexp(0) - torch.where(owned, lse, 0).sum(0)
    columns[NLL] = torch.where(owned, nll, 0).sum(0) + F.softplus(odds)
    columns[LSE], columns[LOGIT_SUM], columns[COUNTED] = (
        lse.logsumexp(0),
        logit_sum.sum(0),
        torch.ones_like(odds),
    )
    if options.entropy:
        log_share = lse.log_softmax(0)
        columns[ENTROPY] = (log_share.exp() * (entropy - log_share)).sum(0)
    columns[ARGMAX] = (argmax + starts[:-1, None]).gather(0, top.argmax(0, keepdim=True))[0].detach()
    return torch.where(counted[:, None], torch.stack(columns, 1), 0)


def label_weights(shard: Shard, class_weight: Tensor, labels: Tensor) -> Tensor:
    """Each token's class weight, from the rank that has it."""
    local = labels - shard.starts[shard.rank]
    mine = (local >= 0) & (local < len(class_weight))
    return shard.gather(class_weight[local * mine] * mine).sum(0)
