"""A drafter's passes on the fused layers' kernels."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.decode.stack.fused import attention_parts, mlp_parts, partial_sums, products
from logitless.decode.stack.heads import remember
from logitless.decode.stack.layers import Attention, Cache, Layer, Linear, Norm
from logitless.decode.stack.rowwise import Stream
from logitless.dflash import layers
from logitless.dflash.drafter import Drafter
from logitless.dflash.fused_convolution import convolved
from logitless.kernels.support import on_device


class FusedContext:
    """A `Context` for a bfloat16 drafter. A block's own keys and values pass through spare slots."""

    def __init__(self, drafter: Drafter, embedding: Tensor, batch: int, capacity: int) -> None:
        config, device = drafter.config, drafter.device
        slots = capacity + config.block_size
        shape = (config.num_hidden_layers, 2, batch, config.num_key_value_heads, slots, config.head_dim)
        self._caches = [Cache(*pair) for pair in torch.zeros(shape, dtype=drafter.dtype, device=device)]
        self.keys = [cache.keys[:, :, :capacity] for cache in self._caches]
        self.values = [cache.values[:, :, :capacity] for cache in self._caches]
        rotation = torch.stack(layers.Rotation.at(torch.arange(slots, device=device)[None], config), 3)[0, 0]
        self._layers = [_read_layer(drafter, index, rotation) for index in range(len(drafter.layers))]
        self._drafter, self._embedding = drafter, embedding

    @torch.no_grad()
    def add(self, taps: Tensor, starts: Tensor) -> None:
        drafter, starts = self._drafter, starts.contiguous()
        with on_device(taps.device):
            parts = partial_sums(taps.to(drafter.dtype).flatten(0, 1).contiguous(), _linear(drafter.fc))
            features = Stream(drafter.dtype).add(parts, _norm(drafter.hidden_norm))
            for layer, cache in zip(self._layers, self._caches, strict=True):
                keys, values = products(features, layer.key, layer.value)
                remember(keys, values, layer.attention, cache, starts)

    @torch.no_grad()
    def block(self, anchors: Tensor, lengths: Tensor) -> Tensor:
        drafter, config, lengths = self._drafter, self._drafter.config, lengths.contiguous()
        tokens = F.pad(anchors[:, None], (0, config.block_size - 1), value=config.mask_token_id)
        norms = [*(layer.before_attention for layer in self._layers), _norm(drafter.norm)]
        stream = Stream(drafter.dtype)
        with on_device(anchors.device):
            embedded = self._embedding[tokens.view(1, -1)]
            x = stream.add(embedded, norms[0], gain=float(config.input_embedding_scale))
            for module, layer, cache, next_norm in zip(
                drafter.layers, self._layers, self._caches, norms[1:], strict=True
            ):
                attention = partial(attention_parts, layer=layer, cache=cache, lengths=lengths)
                x = stream.add(self._around(attention, module.attention_conv, x), layer.before_mlp)
                x = stream.add(self._around(partial(mlp_parts, layer=layer), module.mlp_conv, x), next_norm)
        return x.view(*tokens.shape, -1)

    def _around(
        self, sublayer: Callable[[Tensor], Tensor], convolution: layers.Convolution | None, x: Tensor
    ) -> Tensor:
        if convolution is None:
            return sublayer(x)
        offsets = partial_sums(x, _linear(convolution.kernel_projection))
        convolve = partial(convolved, convolution.base_kernel, offsets, self._drafter.config.block_size)
        return convolve(sublayer(convolve(x[None], 0, x.dtype)), 1, torch.float32)[None]


def _linear(projection: layers.Projection) -> Linear:
    return Linear(projection.matrix, projection.bias)


def _norm(norm: layers.Norm) -> Norm:
    return Norm(norm.weight, float(norm.eps))


def _read_layer(drafter: Drafter, index: int, rotation: Tensor) -> Layer:
    module, (causal, window) = drafter.layers[index], drafter.config.visibility(index)
    attention, mlp = module.self_attn, module.mlp
    norms = _norm(attention.q_norm), _norm(attention.k_norm)
    return Layer(
        _norm(module.input_layernorm),
        _linear(attention.q_proj),
        _linear(attention.k_proj),
        _linear(attention.v_proj),
        Attention(attention.width**-0.5, rotation, *norms, window, causal=causal, aside=True),
        _linear(attention.o_proj),
        _norm(module.post_attention_layernorm),
        _linear(mlp.gate_proj),
        _linear(mlp.up_proj),
        _linear(mlp.down_proj),
    )
