"""The engines' place in autograd and in compiled graphs: one operation serves every loss."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.head import Head
from logitless.loss import dispatch, ticket
from logitless.loss.job import NO_SECOND_DERIVATIVE, Asked, Backward, Job, Needs, Tokens
from logitless.loss.objective import RESULT_COLUMNS, CrossEntropy, Statistics
from logitless.loss.record import announce
from logitless.loss.selftest import Variant, obstacle


class Operands(NamedTuple):
    """Flattened to `[tokens, ...]`. The first five are differentiable, in the order of `Needs`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    features: Tensor | None
    up: Tensor | None
    labels: Tensor
    class_weight: Tensor | None = None  # with `statistics`, the weights of the logit sum
    teacher_hidden: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None


class Options(NamedTuple):
    scale: float
    softcap: float | None
    ignore_index: int
    method: str
    workspace_mib: float | None
    reduction: str = "none"
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    statistics: bool = False  # return `RESULT_COLUMNS` in place of a loss
    entropy: bool = False
    argmax: bool = False
    beta: float = 0.0
    teacher_scale: float = 1.0
    teacher_softcap: float | None = None


_OPERANDS = len(Operands._fields)


def run(operands: Operands, options: Options) -> tuple[Tensor, ...]:
    recording = torch.is_grad_enabled()
    needs = [recording and x is not None and x.requires_grad for x in operands[:5]]
    if not torch.compiler.is_compiling() and _small(operands, options, needs[1] or needs[2]):
        from logitless.loss.small import SmallLoss

        announce("dense")
        return (SmallLoss.apply(*operands[:3], operands.labels, options, Needs(*needs)),)
    return _Loss.apply(needs, options, *operands)


def _small(operands: Operands, options: Options, trains_head: bool) -> bool:
    """Whether `small.py` serves."""
    hidden, weight, bias, _, up, labels, class_weight, _, teacher, _ = operands
    if options.reduction == "none" or options.label_smoothing or options.z_loss or options.workspace_mib:
        return False
    if options.method == "screened" or up is not None or class_weight is not None or teacher is not None:
        return False
    if not (
        dispatch.is_small(labels, *weight.shape) and all(map(_is_packed, (hidden, weight, bias, labels)))
    ):
        return False
    bias_dtype, capped = None if bias is None else bias.dtype, options.softcap is not None
    return (
        obstacle("small", Variant(labels.device, weight.dtype, bias_dtype, capped, False, trains_head))
        is None
    )


def _is_packed(x: Tensor | None) -> bool:
    """Contiguous and aligned, as vector loads and the copy engine need."""
    return x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0)


def _packed(x: Any) -> Any:
    return x if _is_packed(x) else x.clone(memory_format=torch.contiguous_format)


def _job(needs: list[bool], arguments: tuple[Any, ...]) -> tuple[Job, str]:
    given, options = Operands(*map(_packed, arguments[:_OPERANDS])), Options(*arguments[_OPERANDS:])
    teacher = None
    if given.teacher_weight is not None:
        teacher = Head(
            given.teacher_weight, given.teacher_bias, options.teacher_scale, options.teacher_softcap
        )
    head = Head(given.weight, given.bias, options.scale, options.softcap, given.up, teacher)
    tokens = Tokens(given.hidden, given.labels, options.ignore_index, given.features, given.teacher_hidden)
    objective: Statistics | CrossEntropy
    if options.statistics:
        objective = Statistics(given.class_weight, options.entropy)
    else:
        objective = CrossEntropy.over(
            head, given.class_weight, options.reduction, options.label_smoothing, options.z_loss
        )
    asked = Asked(objective.entry_weights, options.entropy, options.argmax, options.beta)
    workspace = None if options.workspace_mib is None else math.ceil(options.workspace_mib * 2**20)
    return Job(head, tokens, objective, Needs(*needs), asked, workspace), options.method


def _evaluate(job: Any, method: str) -> tuple[list[Tensor], Backward]:
    stats, backward = dispatch.forward(job, method)
    results, pull_back = job.objective.results(stats, job.tokens.labels)
    return results, lambda job, grads: backward(job, pull_back(grads))


def _forward(needs: list[bool], *arguments: Any) -> list[Tensor]:
    """A ticket for the backward pass, and then the results."""
    job, method = _job(needs, arguments)
    results, backward = dispatch.in_engine(job.device, _evaluate, job, method)
    return [ticket.issue(backward if any(needs) else None, job.device), *results]


def _backward(grads: list[Tensor | None], issued: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor]:
    """The gradients that are needed."""
    job, method = _job(needs, arguments)
    backward = ticket.redeem(issued) or dispatch.in_engine(job.device, _evaluate, job, method)[1]
    gradients = dispatch.in_engine(job.device, backward, job, grads)
    if gradients.bias is not None:
        gradients = gradients._replace(bias=gradients.bias.view(-1).to(arguments[2].dtype))
    return [gradient for gradient in gradients if gradient is not None]


def _schema() -> str:
    names = {float: "float", float | None: "float?", int: "int", str: "str", bool: "bool"}
    operands = [f"Tensor? {name}" for name in Operands._fields]
    return ", ".join(
        [
            "bool[] needs",
            *operands,
            *(f"{names[kind]} {name}" for name, kind in Options.__annotations__.items()),
        ]
    )


_opaque: Any = partial(torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
_forward_op = _opaque("logitless::loss", _forward, schema=f"({_schema()}) -> Tensor[]")
_backward_op = _opaque(
    "logitless::loss_backward", _backward, schema=f"(Tensor?[] grads, Tensor ticket, {_schema()}) -> Tensor[]"
)


@_forward_op.register_fake
def _(needs: list[bool], *arguments: Any) -> list[Tensor]:
    hidden, options = arguments[0], Options(*arguments[_OPERANDS:])
    shape = hidden.shape[:1] if options.reduction == "none" else ()
    results = len(RESULT_COLUMNS) if options.statistics else 1
    return [
        ticket.blank(hidden.device),
        *(hidden.new_empty(shape, dtype=torch.float32) for _ in range(results)),
    ]


@_backward_op.register_fake
def _(grads: list[Tensor | None], issued: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(arguments, needs, strict=False) if need]


class _Loss(torch.autograd.Function):
    """The dispatcher costs as much as a kernel launch, so the ops are entered only while compiling."""

    @staticmethod
    def forward(
        ctx: Any, needs: list[bool], options: Options, *operands: Tensor | None
    ) -> tuple[Tensor, ...]:
        compiling = torch.compiler.is_compiling()
        issued, *results = (_forward_op if compiling else _forward)(needs, *operands, *options)
        ctx.save_for_backward(issued, *operands)
        ctx.needs, ctx.options = needs, options
        if options.statistics and not compiling:
            ctx.set_materialize_grads(False)  # a statistic that is only logged costs backward nothing
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        compiling = torch.compiler.is_compiling()
        if torch.is_grad_enabled() and not compiling:
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        issued, *operands = ctx.saved_tensors
        found = iter(
            (_backward_op if compiling else _backward)(
                list(grads), issued, ctx.needs, *operands, *ctx.options
            )
        )
        return (
            None,
            None,
            *[next(found) if need else None for need in ctx.needs],
            None,
            None,
            None,
            None,
            None,
        )
