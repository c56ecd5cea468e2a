"""Cross-entropy from hidden states: the public function, and its place in autograd."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.head import Head, check_tensor, checked_head
from logitless.loss import dispatch, ticket
from logitless.loss.job import Backward, Job, Needs, Tokens
from logitless.loss.objective import CrossEntropy

_REDUCTIONS = ("mean", "sum", "none")
_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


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
    method: str = "auto",
    workspace_mib: float | None = None,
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
        method: "dense", "screened" (bfloat16 only; it still turns dense where accuracy demands), or
            "auto" for the faster.
        workspace_mib: a bound on memory beyond the inputs and their gradients.

    Returns:
        The loss, in float32.
    """
    hidden, head = checked_head(hidden, weight, bias, logit_scale, softcap)
    _check_targets(hidden, head, labels, shift, class_weight)
    options = _Options(
        head.scale, head.softcap, ignore_index, reduction, float(label_smoothing), float(z_loss), method,
        None if workspace_mib is None else float(workspace_mib),
    )  # fmt: skip
    _check_options(options, hidden.dtype)

    shape = labels.shape
    labels = labels.long()
    if shift:  # moving the labels spares a copy of the hidden states
        labels = F.pad(labels[..., shift:], (0, min(shift, shape[-1])), value=ignore_index)
    if hidden.ndim != 2:
        hidden, labels = hidden.reshape(-1, head.dim), labels.reshape(-1)
    recording = torch.is_grad_enabled()
    needs = [recording and x is not None and x.requires_grad for x in (hidden, head.weight, bias)]
    if class_weight is not None:
        class_weight = class_weight.float()
    loss = _CrossEntropy.apply(hidden, head.weight, bias, labels, class_weight, needs, options)
    if reduction != "none":
        return loss
    return loss.view(shape)[..., :-shift].contiguous() if shift else loss.view(shape)


class _Options(NamedTuple):
    logit_scale: float
    softcap: float | None
    ignore_index: int
    reduction: str
    label_smoothing: float
    z_loss: float
    method: str
    workspace_mib: float | None


def _check_targets(
    hidden: Tensor, head: Head, labels: Tensor, shift: int, class_weight: Tensor | None
) -> None:
    check_tensor("labels", labels, hidden.device)
    if labels.dtype not in _LABEL_DTYPES:
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(f"labels must be {tuple(hidden.shape[:-1])} like hidden, not {tuple(labels.shape)}")
    if shift < 0 or (shift and labels.ndim == 0):
        raise ValueError(f"shift must be zero or more, and needs a sequence axis; got {shift}")
    if class_weight is not None:
        check_tensor("class_weight", class_weight, hidden.device)
        if class_weight.shape != (head.vocab,):
            raise ValueError(
                f"class_weight must be [{head.vocab}] like weight, not {tuple(class_weight.shape)}"
            )
        if class_weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("class_weight is not differentiable; pass class_weight.detach()")


def _check_options(options: _Options, dtype: torch.dtype) -> None:
    if options.reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {options.reduction!r}")
    if options.method not in dispatch.METHODS:
        raise ValueError(f"method must be one of {dispatch.METHODS}, not {options.method!r}")
    if options.method == "screened" and dtype != torch.bfloat16:
        raise ValueError(f'method="screened" serves bfloat16 only, not {dtype}')
    if not 0 <= options.label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {options.label_smoothing}")
    if not 0 <= options.z_loss < math.inf:
        raise ValueError(f"z_loss must be zero or more, not {options.z_loss}")
    if options.workspace_mib is not None and not 0 < options.workspace_mib < math.inf:
        raise ValueError(f"workspace_mib must be positive and finite, or None, not {options.workspace_mib}")


def _job(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    class_weight: Tensor | None,
    needs: list[bool],
    options: _Options,
) -> tuple[Job, CrossEntropy]:
    head = Head(
        _packed(weight), None if bias is None else _packed(bias), options.logit_scale, options.softcap
    )
    objective = CrossEntropy.over(
        head, class_weight, options.reduction, options.label_smoothing, options.z_loss
    )
    workspace = None if options.workspace_mib is None else math.ceil(options.workspace_mib * 2**20)
    tokens = Tokens(_packed(hidden), _packed(labels), options.ignore_index)
    return Job(head, tokens, objective, Needs(*needs), objective.entry_weights, workspace), objective


def _packed(x: Tensor) -> Tensor:
    """Contiguous and aligned, as vector loads and the copy engine need."""
    return (
        x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
    )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The loss, and a ticket for its backward pass."""
    options = _Options(*arguments[6:])
    job, objective = _job(*arguments[:6], options)  # type: ignore[call-arg]
    loss, backward = dispatch.on_device(job.device, _run, job, objective, options.method)
    return loss, ticket.issue(backward if any(job.needs) else None, job.device)


def _run(job: Job, objective: CrossEntropy, method: str) -> tuple[Tensor, Backward]:
    stats, backward = dispatch.forward(job, method)
    loss, divisor = objective.value(stats, job.tokens.labels)
    return loss, lambda job, grad: backward(job, grad if divisor is None else grad / divisor)


def _backward(grad: Tensor, issued: Tensor, *arguments: Any) -> list[Tensor]:
    """The gradients that are needed."""
    options = _Options(*arguments[6:])
    job, objective = _job(*arguments[:6], options)  # type: ignore[call-arg]
    backward = (
        ticket.redeem(issued) or dispatch.on_device(job.device, _run, job, objective, options.method)[1]
    )
    of_hidden, of_weight, of_bias = dispatch.on_device(job.device, backward, job, grad)
    if of_bias is not None:
        of_bias = of_bias.to(arguments[2].dtype)
    return [gradient for gradient in (of_hidden, of_weight, of_bias) if gradient is not None]


_ARGUMENTS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor? class_weight, bool[] needs, "
    "float logit_scale, float? softcap, int ignore_index, str reduction, float label_smoothing, "
    "float z_loss, str method, float? workspace_mib"
)
_opaque = partial(torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
_forward_op = _opaque("logitless::cross_entropy", _forward, schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)")
_backward_op = _opaque(
    "logitless::cross_entropy_backward",
    _backward,
    schema=f"(Tensor grad, Tensor ticket, {_ARGUMENTS}) -> Tensor[]",
)


@_forward_op.register_fake
def _(hidden: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    shape = hidden.shape[:1] if _Options(*arguments[5:]).reduction == "none" else ()
    return hidden.new_empty(shape, dtype=torch.float32), ticket.blank(hidden.device)


@_backward_op.register_fake
def _(grad: Tensor, issued: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(arguments, arguments[5], strict=False) if need]


class _CrossEntropy(torch.autograd.Function):
    """The dispatcher costs as much as a kernel launch, so the ops are entered only while compiling."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        class_weight: Tensor | None,
        needs: list[bool],
        options: _Options,
    ) -> Tensor:
        tensors = (hidden, weight, bias, labels, class_weight)
        loss, issued = (_forward_op if torch.compiler.is_compiling() else _forward)(*tensors, needs, *options)
        ctx.save_for_backward(issued, *tensors)
        ctx.needs, ctx.options = needs, options
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("linear_cross_entropy has no second derivative; do not pass create_graph=True")
        run = _backward_op if torch.compiler.is_compiling() else _backward
        gradients = iter(run(grad, *ctx.saved_tensors, ctx.needs, *ctx.options))
        return *[next(gradients) if need else None for need in ctx.needs], None, None, None, None
