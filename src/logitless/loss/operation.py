"""The engines' place in autograd and in compiled graphs: one operation serves every loss."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.custom_ops import custom_op
from logitless.loss import dispatch, ticket
from logitless.loss.job import Asked, Job, Needs, Tokens
from logitless.loss.objective import RESULT_COLUMNS, CrossEntropy, Statistics
from logitless.loss.record import announce
from logitless.loss.request import Operands, Options, PullBack

_OPERANDS = len(Operands._fields)
_NO_SECOND_DERIVATIVE = "logitless's losses have no second derivative; do not pass create_graph=True"


def run(operands: Operands, options: Options) -> tuple[Tensor, ...]:
    recording = torch.is_grad_enabled()
    needs = [recording and x is not None and x.requires_grad for x in operands[:5]]
    return _Loss.apply(needs, options, *operands)


def _packed(operands: Iterable[Any]) -> Operands:
    """Contiguous and aligned, as vector loads and the copy engine need."""
    return Operands._make(
        [
            x
            if x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0)
            else x.clone(memory_format=torch.contiguous_format)
            for x in operands
        ]
    )


def _job(needs: Needs, given: Operands, options: Options) -> Job:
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
    return Job(head, tokens, objective, needs, asked, workspace)


def _evaluate(needs: Needs, given: Operands, options: Options) -> tuple[list[Tensor], PullBack]:
    if dispatch.takes_short_way(needs, given, options):
        from logitless.loss import small

        announce("dense")
        return small.evaluate(needs, given, options)
    job: Any = _job(needs, given, options)
    stats, backward = dispatch.forward(job, options.method)
    results, to_upstream = job.objective.results(stats, given.labels)
    return results, lambda given, grads: backward(_job(needs, given, options), to_upstream(grads))


def _forward(needs: list[bool], operands: Iterable[Any], options: Options) -> list[Tensor]:
    """A ticket for the backward pass, and then the results."""
    given = _packed(operands)
    device = given.labels.device
    results, pull_back = dispatch.in_engine(device, _evaluate, Needs(*needs), given, options)
    return [ticket.issue(pull_back if any(needs) else None, device), *results]


def _backward(
    grads: list[Tensor | None], issued: Tensor, needs: list[bool], operands: Iterable[Any], options: Options
) -> list[Tensor]:
    """The gradients that are needed."""
    given = _packed(operands)
    device = given.labels.device
    pull_back = (
        ticket.redeem(issued) or dispatch.in_engine(device, _evaluate, Needs(*needs), given, options)[1]
    )
    gradients = dispatch.in_engine(device, pull_back, given, grads)
    if gradients.bias is not None and given.bias is not None:
        gradients = gradients._replace(bias=gradients.bias.view(-1).to(given.bias.dtype))
    return [gradient for gradient in gradients if gradient is not None]


def _flat(run: Callable[..., list[Tensor]], leading: int) -> Callable[..., list[Tensor]]:
    """`run` as an op takes it: with each operand and option as an argument of its own."""
    last = leading + _OPERANDS
    return lambda *arguments: run(*arguments[:leading], arguments[leading:last], Options(*arguments[last:]))


def _schema(*leading: str) -> str:
    names = {float: "float", float | None: "float?", int: "int", str: "str", bool: "bool"}
    operands = [f"Tensor? {name}" for name in Operands._fields]
    options = [f"{names[kind]} {name}" for name, kind in Options.__annotations__.items()]
    return f"({', '.join([*leading, 'bool[] needs', *operands, *options])}) -> Tensor[]"


def _fake_forward(needs: list[bool], *arguments: Any) -> list[Tensor]:
    hidden, options = arguments[0], Options(*arguments[_OPERANDS:])
    shape = hidden.shape[:1] if options.reduction == "none" else ()
    results = len(RESULT_COLUMNS) if options.statistics else 1
    return [
        ticket.blank(hidden.device),
        *(hidden.new_empty(shape, dtype=torch.float32) for _ in range(results)),
    ]


def _fake_backward(
    grads: list[Tensor | None], issued: Tensor, needs: list[bool], *arguments: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(arguments, needs, strict=False) if need]


_TAGS = [torch.Tag.cudagraph_unsafe]
_forward_op = custom_op("loss", _fake_forward, _schema(), _TAGS)(_flat(_forward, 1))
_backward_op = custom_op("loss_backward", _fake_backward, _schema("Tensor?[] grads", "Tensor ticket"), _TAGS)(
    _flat(_backward, 3)
)


class _Loss(torch.autograd.Function):
    """The dispatcher costs as much as a kernel launch, so the ops are entered only while compiling."""

    @staticmethod
    def forward(
        ctx: Any, needs: list[bool], options: Options, *operands: Tensor | None
    ) -> tuple[Tensor, ...]:
        compiling = torch.compiler.is_compiling()
        issued, *results = (
            _forward_op(needs, *operands, *options) if compiling else _forward(needs, operands, options)
        )
        ctx.save_for_backward(issued, *operands)
        ctx.needs, ctx.options = needs, options
        if options.statistics and not compiling:
            ctx.set_materialize_grads(False)  # a statistic that is only logged costs backward nothing
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        compiling = torch.compiler.is_compiling()
        if torch.is_grad_enabled() and not compiling:
            raise RuntimeError(_NO_SECOND_DERIVATIVE)
        issued, *operands = ctx.saved_tensors
        if compiling:
            found = iter(_backward_op(list(grads), issued, ctx.needs, *operands, *ctx.options))
        else:
            found = iter(_backward(list(grads), issued, ctx.needs, operands, ctx.options))
        gradients = [next(found) if need else None for need in ctx.needs]
        return None, None, *gradients, *[None] * (_OPERANDS - len(gradients))
