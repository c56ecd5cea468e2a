"""A loss's checked arguments, flat enough for a compiled graph."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from logitless.loss.job import Gradients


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


# From the results' gradients to the operands'. It takes the operands again, and runs once.
PullBack = Callable[[Operands, list[Tensor | None]], Gradients]
