"""Products with weights that exist densely only while a product reads them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import grouped_mm

from logitless.counter.paths import expand
from logitless.head import DTYPES


class Weights(Protocol):
    @property
    def handle(self) -> Tensor:
        """The tensor that receives the weights' gradient."""

    @property
    def revision(self) -> int:
        """Changes whenever the weights do."""

    def dense(self, dtype: torch.dtype) -> Tensor: ...

    def traced_product(self, rows: Tensor, ends: Tensor | None) -> Tensor:
        """`rows @ weights.mT` in operations that the compiler can differentiate."""


class Feed:
    """How a product's rows are made. They are made again in backward, so that only the inputs are kept."""

    def traced(self, *inputs: Tensor) -> Tensor:
        """The rows, in operations that autograd can differentiate."""
        return inputs[0]

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.traced(*inputs)

    def backward(self, upstream: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        """The rows, and then the gradient of each input."""
        return inputs[0], upstream

    def after(self, output: Tensor) -> Tensor:
        """A linear map of the product. It shares the product's autograd node, which spares the host one."""
        return output

    def before(self, upstream: Tensor) -> Tensor:
        """The transpose of `after`."""
        return upstream.contiguous()


def product(weights: Weights, feed: Feed, ends: Tensor | None, *inputs: Tensor) -> Tensor:
    """`feed(*inputs) @ weights.mT`. Of a stack, matrix `i` takes the rows up to `ends[i]`."""
    if torch.compiler.is_compiling():
        return feed.after(weights.traced_product(feed.traced(*inputs), ends))
    return _Product.apply(weights, feed, ends, weights.handle, *inputs)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weights: Weights, feed: Feed, ends: Tensor | None, _: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.parts = weights, weights.revision, feed, ends
        rows = feed.forward(*inputs)
        return feed.after(multiply(rows, weights.dense(rows.dtype).mT, ends))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (weights, revision, feed, ends), inputs = ctx.parts, ctx.saved_tensors
        if weights.revision != revision:
            raise RuntimeError("a layer's weights changed between its forward and its backward pass")
        upstream = feed.before(upstream)
        if any(ctx.needs_input_grad[4:]):
            rows, *gradients = feed.backward(multiply(upstream, weights.dense(upstream.dtype), ends), *inputs)
        else:
            rows, gradients = feed.forward(*inputs), [None] * len(inputs)
        own = weight_gradient(upstream, rows, ends) if ctx.needs_input_grad[3] else None
        return None, None, None, own, *gradients


def multiply(rows: Tensor, matrices: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None:
        return torch.mm(rows, matrices)
    if _groupable(rows, *matrices.shape[1:]):
        return grouped_mm(rows.contiguous(), matrices, offs=ends)
    return torch.cat([rows[group] @ matrix for group, matrix in zip(_groups(ends), matrices, strict=True)])


def weight_gradient(upstream: Tensor, rows: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None:
        return torch.mm(upstream.T, rows)
    if _groupable(rows, upstream.shape[1], rows.shape[1]):
        return grouped_mm(upstream.contiguous().T, rows.contiguous(), offs=ends)
    return torch.stack([upstream[group].T @ rows[group] for group in _groups(ends)])


def _groupable(rows: Tensor, *widths: int) -> bool:
    """PyTorch's grouped product needs rows of whole 16-byte units."""
    served = rows.dtype in DTYPES and (rows.is_cuda or rows.is_cpu) and len(rows) > 0
    return served and all(width * rows.itemsize % 16 == 0 for width in widths)


def _groups(ends: Tensor) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise([0, *ends.tolist()])]


# The compiler sees a product with its decoding as one operation. Otherwise it would keep the dense matrix.
@torch.library.custom_op("logitless::counter_product", mutates_args=())
def coded_product(
    rows: Tensor,
    handle: Tensor,
    codes: Tensor,
    scale: Tensor,
    ends: Tensor | None,
    ticks: int,
    backward: bool,
) -> Tensor:
    dense = expand(codes, scale, handle.shape[-1], ticks, rows.dtype)
    return multiply(rows, dense if backward else dense.mT, ends)


@coded_product.register_fake
def _(rows: Tensor, handle: Tensor, *others: Any) -> Tensor:
    return rows.new_empty(rows.shape[0], handle.shape[-1 if others[-1] else -2])


_traced_gradient = torch.library.custom_op("logitless::counter_gradient", weight_gradient, mutates_args=())


@_traced_gradient.register_fake
def _(upstream: Tensor, rows: Tensor, ends: Tensor | None) -> Tensor:
    return rows.new_empty(*(() if ends is None else ends.shape), upstream.shape[1], rows.shape[1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.ticks = inputs[5]


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    rows, handle, codes, scale, ends = ctx.saved_tensors
    through = coded_product(upstream, handle, codes, scale, ends, ctx.ticks, True)
    return through, _traced_gradient(upstream, rows, ends), None, None, None, None, None


coded_product.register_autograd(_differentiate, setup_context=_remember)
