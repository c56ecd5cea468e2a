"""Other implementations of the benchmarks' tasks. Each is imported only when it is asked for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.bench.heads import Sample

Scalar = Callable[[Sample], Tensor]
Peers = dict[str, Callable[[], Scalar]]
OURS_COMPILED = "logitless-compiled"
NAMES = (OURS_COMPILED, "stock", "compile", "torch-fused", "liger", "liger-32", "cce", "trl")


class Unfit(Exception):
    """A peer cannot serve these inputs."""


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Unfit(otherwise)


def compiled(function: Scalar) -> Scalar:
    return torch.compile(function, dynamic=False)


def of_loss(sample: Sample, softcap: float | None) -> Peers:
    def stock(x: Sample) -> Tensor:
        logits = F.linear(x.hidden, x.weight, x.bias)
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        return F.cross_entropy(logits.float(), x.labels)

    def torch_fused() -> Scalar:
        _require(softcap is None and hasattr(F, "linear_cross_entropy"), "needs torch 2.13 and no soft cap")
        options = torch.nn.LinearCrossEntropyOptions()  # type: ignore[attr-defined]
        return lambda x: F.linear_cross_entropy(*x[:3], linear_bias=x.bias, options=options)

    def liger(*tuning: Any) -> Scalar:
        _require(sample.hidden.is_cuda, "needs a GPU")
        from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Liger

        return lambda x: Liger.apply(*x, None, -100, 0.0, 0.0, "mean", softcap, *tuning)[0]

    def cut_cross_entropy() -> Scalar:
        _require(sample.hidden.is_cuda, "needs a GPU")
        _require(sample.bias is None and sample.hidden.element_size() == 2, "needs 16 bits and no bias")
        from cut_cross_entropy import linear_cross_entropy

        return lambda x: linear_cross_entropy(*x[:3], softcap=softcap)

    return {
        "stock": lambda: stock,
        "compile": partial(compiled, stock),
        "torch-fused": torch_fused,
        "liger": liger,
        "liger-32": partial(liger, False, None, False, False, False, None, None, 32),  # chunk_mem_const
        "cce": cut_cross_entropy,
        "trl": partial(_trl_head, sample, softcap, (), lambda results, _: -results[0].mean()),
    }


def of_log_probs(
    sample: Sample, softcap: float | None, entropy: bool, weighted: Callable[[Any, Any], Tensor]
) -> Peers:
    return {"trl": partial(_trl_head, sample, softcap, ("entropy",) * entropy, weighted)}


def _trl_head(
    sample: Sample, softcap: float | None, outputs: tuple[str, ...], reduce: Callable[[Any, Any], Tensor]
) -> Scalar:
    from trl.kernels import ChunkedLogProbFunction

    counted = sample.labels != -100
    span = slice(None) if counted.all() else counted

    def run(x: Sample) -> Tensor:
        arguments = (x.hidden[span], x.weight, x.bias, x.labels[span])
        return reduce(ChunkedLogProbFunction.apply(*arguments, 1.0, 32768, softcap, 1.0, outputs), span)

    return run


def of_divergence(teacher: Sample, softcap: float | None, beta: float) -> Peers:
    def liger() -> Scalar:
        _require(teacher.hidden.is_cuda, "needs a GPU")
        _require(teacher.bias is None and softcap is None, "has no bias or soft cap")
        from liger_kernel.ops.fused_linear_jsd import LigerFusedLinearJSDFunction

        return lambda x: LigerFusedLinearJSDFunction.apply(*x[:2], *teacher[:2], None, beta)

    def trl() -> Scalar:
        from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

        rest = (*teacher[:2], teacher.bias, beta, 1.0, 1.0, softcap, 1.0, softcap)
        return lambda x: ChunkedDivergenceFunction.apply(*x[:2], x.bias, *rest)[0].mean()

    return {"liger": liger, "trl": trl}
