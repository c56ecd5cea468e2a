"""A pass through a stack of layers on the Triton kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from logitless.decode.body import Passed
from logitless.decode.stack import tiles
from logitless.decode.stack.attention import attend
from logitless.decode.stack.layers import Cache, Layer, Linear, Stack
from logitless.decode.stack.product import product
from logitless.decode.stack.rowwise import Stream, gated
from logitless.kernels.support import on_device


def run(
    stack: Stack, embedded: Tensor, caches: Sequence[Cache], lengths: Tensor, taps: Sequence[int] = ()
) -> Passed:
    """Read `[batch, rows, width]` embeddings at the positions from each length on."""
    with on_device(embedded.device):
        return _run(stack, embedded, caches, lengths.contiguous(), taps)


def _run(
    stack: Stack, embedded: Tensor, caches: Sequence[Cache], lengths: Tensor, taps: Sequence[int]
) -> Passed:
    batch, rows, width = embedded.shape
    tapped = embedded.new_empty(batch * rows, len(taps), width)
    stream = Stream(embedded.dtype)
    norms = [*(layer.before_attention for layer in stack.layers), stack.final_norm]
    x = stream.add(embedded.reshape(1, -1, width).contiguous(), norms[0])
    for index, (layer, cache) in enumerate(zip(stack.layers, caches, strict=True)):
        parts = attention_parts(x, layer, cache, lengths)
        x = stream.add(parts, layer.before_mlp, parts_norm=layer.after_attention, gain=layer.gain)
        tap = tapped[:, taps.index(index)] if index in taps else None
        x = stream.add(
            mlp_parts(x, layer), norms[index + 1], parts_norm=layer.after_mlp, gain=layer.gain, tap=tap
        )
    for place, index in enumerate(taps):
        if taps.index(index) != place:
            tapped[:, place] = tapped[:, taps.index(index)]
    return Passed(x.view(batch, rows, width), tapped.view(batch, rows, -1) if taps else None)


def attention_parts(x: Tensor, layer: Layer, cache: Cache, lengths: Tensor) -> Tensor:
    queries, keys, values = products(x, layer.query, layer.key, layer.value)
    return partial_sums(attend(queries, keys, values, layer.attention, cache, lengths), layer.output)


def mlp_parts(x: Tensor, layer: Layer) -> Tensor:
    if _has_many_rows(x, layer.gate):
        inner = gated(_library_product(x, layer.gate), _library_product(x, layer.up), layer.activation)
    else:
        inner = product(x, (layer.gate, layer.up), x.dtype, activation=layer.activation)[0]
    return partial_sums(inner, layer.down)


def products(x: Tensor, *linears: Linear) -> Sequence[Tensor]:
    if _has_many_rows(x, linears[0]):
        return [_library_product(x, linear) for linear in linears]
    heights = [linear.matrix.shape[0] for linear in linears]
    return product(x, linears, torch.float32)[0].split_with_sizes(heights, 1)


def partial_sums(x: Tensor, linear: Linear) -> Tensor:
    """`[parts, rows, outputs]`, whose sum is the product."""
    if _has_many_rows(x, linear):
        return _library_product(x, linear)[None]
    return product(x, (linear,), torch.float32, divisible=True)


def _has_many_rows(x: Tensor, linear: Linear) -> bool:
    return x.shape[0] > tiles.MOST_ROWS and isinstance(linear.matrix, Tensor)


def _library_product(x: Tensor, linear: Linear) -> Tensor:
    assert isinstance(linear.matrix, Tensor)
    return functional.linear(x, linear.matrix, linear.bias)
