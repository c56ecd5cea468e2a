"""Other implementations of the mean loss. Each is made only if it is installed and can take the inputs."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.bench.heads import Sample

Loss = Callable[[], Tensor]


class Unfit(Exception):
    """A peer cannot serve these inputs."""


def _stock_loss(sample: Sample, softcap: float | None) -> Tensor:
    logits = F.linear(sample.hidden, sample.weight, sample.bias)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(logits.float(), sample.labels)


def _stock(sample: Sample, softcap: float | None) -> Loss:
    return partial(_stock_loss, sample, softcap)


def _compiled(sample: Sample, softcap: float | None) -> Loss:
    torch.compiler.reset()  # or, after several shapes, it would stop compiling
    return partial(torch.compile(_stock_loss, dynamic=False), sample, softcap)


def _torch_fused(sample: Sample, softcap: float | None) -> Loss:
    if softcap is not None or not hasattr(F, "linear_cross_entropy"):
        raise Unfit("needs torch 2.13, and has no soft cap")
    options = torch.nn.LinearCrossEntropyOptions()  # type: ignore[attr-defined]
    return partial(F.linear_cross_entropy, *sample[:3], linear_bias=sample.bias, options=options)


def _needs_gpu(sample: Sample) -> None:
    if not sample.hidden.is_cuda:
        raise Unfit("needs a GPU")


def _liger(chunk_memory: int | None, sample: Sample, softcap: float | None) -> Loss:
    _needs_gpu(sample)
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Function

    arguments = (*sample, None, -100, 0.0, 0.0, "mean", softcap)
    tuning = () if chunk_memory is None else (False, None, False, False, False, None, None, chunk_memory)
    return lambda: Function.apply(*arguments, *tuning)[0]


def _cut_cross_entropy(sample: Sample, softcap: float | None) -> Loss:
    _needs_gpu(sample)
    from cut_cross_entropy import linear_cross_entropy

    if sample.bias is not None or sample.hidden.dtype == torch.float32:
        raise Unfit("takes neither a bias nor float32")
    return partial(linear_cross_entropy, *sample[:3], softcap=softcap)


def _trl(sample: Sample, softcap: float | None) -> Loss:
    from trl.kernels import ChunkedLogProbFunction

    def loss() -> Tensor:
        counted = sample.labels != -100
        arguments = (sample.hidden[counted], sample.weight, sample.bias, sample.labels[counted])
        return -ChunkedLogProbFunction.apply(*arguments, 1.0, 32768, softcap, 1.0, ())[0].mean()

    return loss


LOSS_PEERS: dict[str, Callable[[Sample, float | None], Loss]] = {
    "stock": _stock,
    "compile": _compiled,
    "torch-fused": _torch_fused,
    "liger": partial(_liger, None),
    "liger-32": partial(_liger, 32),
    "cce": _cut_cross_entropy,
    "trl": _trl,
}
