"""What the layers compute, in plain PyTorch and in the embeddings' dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from logitless.decode.body import Passed
from logitless.decode.stack.layers import Attention, Cache, Layer, Linear, Norm, Stack
from logitless.decode.stack.packed import PackedMatrix


def run(
    stack: Stack, embedded: Tensor, caches: Sequence[Cache], lengths: Tensor, taps: Sequence[int] = ()
) -> Passed:
    stream, streams = embedded, []
    for layer, cache in zip(stack.layers, caches, strict=True):
        added = _attention(normalized(stream, layer.before_attention), layer, cache, lengths)
        stream = stream + layer.gain * normalized(added, layer.after_attention)
        added = _mlp(normalized(stream, layer.before_mlp), layer)
        stream = stream + layer.gain * normalized(added, layer.after_mlp)
        streams.append(stream)
    tapped = torch.cat([streams[index] for index in taps], -1) if taps else None
    return Passed(normalized(stream, stack.final_norm), tapped)


def product(x: Tensor, linear: Linear) -> Tensor:
    matrix, bias = linear
    weight = matrix.dense(x.dtype) if isinstance(matrix, PackedMatrix) else matrix.to(x.dtype)
    return functional.linear(x, weight, None if bias is None else bias.to(x.dtype))


def normalized(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    scales = norm.weight.float() + norm.offset
    return functional.rms_norm(x.float(), scales.shape, scales, norm.epsilon).to(x.dtype)


def _mlp(x: Tensor, layer: Layer) -> Tensor:
    gate = product(x, layer.gate)
    gate = functional.silu(gate) if layer.activation == "silu" else functional.gelu(gate, approximate="tanh")
    return product(gate * product(x, layer.up), layer.down)


def _attention(x: Tensor, layer: Layer, cache: Cache, lengths: Tensor) -> Tensor:
    attention, (batch, _, _, width) = layer.attention, cache.keys.shape
    positions = lengths[:, None] + torch.arange(x.shape[1], device=x.device)
    queries, keys, values = (
        product(x, linear).unflatten(2, (-1, width)) for linear in (layer.query, layer.key, layer.value)
    )
    queries = _rotated(normalized(queries, attention.query_norm), positions, attention)
    keys = _rotated(normalized(keys, attention.key_norm), positions, attention)
    sequences = torch.arange(batch, device=x.device)[:, None]
    cache.keys[sequences, :, positions], cache.values[sequences, :, positions] = keys, values
    return product(mixed(queries, attention, cache, lengths), layer.output)


def mixed(queries: Tensor, attention: Attention, cache: Cache, lengths: Tensor) -> Tensor:
    """The values that `[batch, rows, heads, width]` queries mix, side by side. The cache holds their rows."""
    (_, heads, capacity, _), device = cache.keys.shape, queries.device
    positions = lengths[:, None] + torch.arange(queries.shape[1], device=device)
    slots = torch.arange(capacity, device=device)
    distance = positions[..., None] - slots
    written = distance[:, -1:] >= 0
    visible = (distance >= 0 if attention.causal else written) & (
        distance.abs() < (attention.window or capacity)
    )
    scores = (
        torch.einsum("brhgd,bhkd->bhgrk", queries.unflatten(2, (heads, -1)), cache.keys) * attention.scale
    )
    if attention.softcap is not None:
        scores = attention.softcap * torch.tanh(scores / attention.softcap)
    weights = scores.float().masked_fill(~visible[:, None, None], -torch.inf).softmax(-1).to(scores.dtype)
    return torch.einsum("bhgrk,bhkd->brhgd", weights, cache.values.where(written[..., None], 0)).flatten(2)


def _rotated(heads: Tensor, positions: Tensor, attention: Attention) -> Tensor:
    if attention.rotation is None:
        return heads
    cosines, sines = attention.rotation[positions][:, :, None].to(heads.dtype).unbind(3)
    pairs = cosines.shape[-1]
    first, second, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], -1)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], -1)
