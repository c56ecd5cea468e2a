"""Reads a Llama-shaped transformers model as a `Stack` over its own tensors."""

import inspect
from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from logitless.decode.stack.layers import Attention, Layer, Linear, Norm, Stack
from logitless.decode.stack.tiles import takes_heads
from logitless.integrations.decoding.layout import changing_rotaries, windows_of
from logitless.integrations.decoding.obstacles import model_obstacle
from logitless.integrations.decoding.twin import twin_of

# A short trial cannot show what a family does only far into a text, so each of these has been read.
FAMILIES = (
    "llama",
    "mistral",
    "ministral",
    "qwen2",
    "qwen3",
    "smollm3",
    "granite",
    "phi3",
    "gemma",
    "gemma2",
    "gemma3",
)
_HOMES = (
    "torch.nn.modules.",
    "transformers.activations",
    *(f"transformers.models.{name}." for name in FAMILIES),
)
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}


class Unreadable(Exception):
    """The fused layers would not compute what this model does."""


def read_stack(model: Any, positions: int) -> Stack:
    """Raises `Unreadable`, with the reason."""
    _check_code(model, "the model")
    if obstacle := model_obstacle(model):
        raise Unreadable(obstacle)
    decoder = model.get_decoder()
    for name, module in decoder.named_modules():
        _check_code(module, name or "the decoder")
        if "forward" in vars(module):
            raise Unreadable(f"the forward of {name or 'the decoder'} has been replaced")
        dropout = module.p if isinstance(module, nn.Dropout) else vars(module).get("attention_dropout")
        if module.training and dropout:
            raise Unreadable(f"{name} applies dropout")

    if model.get_input_embeddings().max_norm is not None:
        raise Unreadable("its embeddings are renormalized")

    reader = _Reader(model, cache(lambda kind: _rotation(decoder, kind, positions)))
    try:
        stack = Stack(
            tuple(map(reader.layer, range(decoder.config.num_hidden_layers))), reader.norm(decoder.norm)
        )
    except AttributeError as error:
        raise Unreadable(f"its layers have an unknown shape ({error})") from error
    for name, tensor in chain(
        decoder.layers.named_parameters("layers"), decoder.layers.named_buffers("layers")
    ):
        if id(tensor) not in reader.seen:
            raise Unreadable(f"{name} has an unknown role")
    return stack


def embed(model: Any) -> Callable[[Tensor], Tensor]:
    """Indexing, since PyTorch's own lookup takes a few tokens one after another."""
    decoder = model.get_decoder()
    table, factor = decoder.embed_tokens.weight.detach(), vars(decoder).get("embedding_multiplier")
    if hasattr(decoder.embed_tokens, "embed_scale"):
        factor = decoder.embed_tokens.embed_scale.to(table.dtype)
    return lambda tokens: table[tokens] if factor is None else table[tokens] * factor


def _check_code(module: nn.Module, name: str) -> None:
    kind = type(module)
    if not (
        kind.__module__.startswith(_HOMES) and inspect.unwrap(kind.forward).__module__.startswith(_HOMES)
    ):
        raise Unreadable(f"{name} runs code that has no fused form ({kind.__module__}.{kind.__qualname__})")


def _rotation(decoder: Any, kind: str, positions: int) -> Tensor:
    rotary = twin_of(decoder.rotary_emb)[decoder.rotary_emb]
    if changing_rotaries(rotary):  # callers stay within `fixed_rotary_span`
        if not isinstance(rotary.rope_type, str):
            raise Unreadable("its rotary frequencies change with the text's length")
        rotary.rope_type, rotary.inv_freq = "default", rotary.original_inv_freq
    every = torch.arange(positions, device=decoder.norm.weight.device)[None]
    kinds = [kind] if isinstance(rotary.rope_type, dict) else []
    cosines, sines = rotary.forward(every.float(), every, *kinds)
    return torch.stack([table[0].chunk(2, 1)[0] for table in (cosines, sines)], 1)


class _Reader:
    def __init__(self, model: Any, rotation: Callable[[str], Tensor]) -> None:
        self._decoder, self._rotation, self._windows = model.get_decoder(), rotation, windows_of(model)
        self._config, self._like = self._decoder.config, model.get_input_embeddings().weight
        self._gemma = self._config.model_type.startswith("gemma")
        self.seen: set[int] = set()

    def layer(self, index: int) -> Layer:
        module = self._decoder.layers[index]
        attention, mlp = module.self_attn, module.mlp
        if hasattr(attention, "qkv_proj"):
            shared = self._config.num_key_value_heads * attention.head_dim
            heights = [attention.o_proj.in_features, shared, shared]
            query, key, value = self._split(attention.qkv_proj, heights)
            gate, up = self._split(mlp.gate_up_proj, [mlp.down_proj.in_features] * 2)
            activation = type(mlp.activation_fn).__name__
        else:
            query, key, value = map(self._linear, (attention.q_proj, attention.k_proj, attention.v_proj))
            gate, up = map(self._linear, (mlp.gate_proj, mlp.up_proj))
            activation = type(mlp.act_fn).__name__
        if activation not in _ACTIVATIONS:
            raise Unreadable(f"its activation is {activation}")
        if len({linear.bias is None for linear in (query, key, value)}) > 1:
            raise Unreadable("only some of its query, key and value products have a bias")
        middle = self.norm(module.post_attention_layernorm)
        wrapped = hasattr(module, "pre_feedforward_layernorm")
        return Layer(
            self.norm(module.input_layernorm),
            query,
            key,
            value,
            self._attention(attention, index),
            self._linear(attention.o_proj),
            self.norm(module.pre_feedforward_layernorm) if wrapped else middle,
            gate,
            up,
            self._linear(mlp.down_proj),
            _ACTIVATIONS[activation],
            middle if wrapped else None,
            self.norm(module.post_feedforward_layernorm) if wrapped else None,
            float(vars(module).get("residual_multiplier", 1)),
        )

    def norm(self, module: Any) -> Norm:
        epsilon = module.eps if self._gemma else module.variance_epsilon
        return Norm(self._tensor(module.weight), float(epsilon), float(self._gemma))

    def _attention(self, module: Any, index: int) -> Attention:
        if not takes_heads(module.head_dim):
            raise Unreadable(f"its heads are {module.head_dim} wide")
        if not module.is_causal or not getattr(self._config, "is_causal", True):
            raise Unreadable("its attention is not causal")
        kinds = getattr(self._config, "layer_types", None)
        kind = kinds[index] if kinds else next(iter(self._windows))
        if kind == "chunked_attention":
            raise Unreadable("its attention is chunked")
        normed = hasattr(module, "q_norm")
        # transformers' sdpa attention leaves the cap out.
        softcap = self._config._attn_implementation != "sdpa" and vars(module).get("attn_logit_softcapping")
        if softcap and self._config.model_type != "gemma2":
            raise Unreadable("its attention scores are capped")
        return Attention(
            float(module.scaling),
            self._rotation(kind) if vars(module).get("use_rope", True) else None,
            self.norm(module.q_norm) if normed else None,
            self.norm(module.k_norm) if normed else None,
            self._windows[kind],
            float(softcap) if softcap else None,
        )

    def _linear(self, module: Any) -> Linear:
        if type(module) is not nn.Linear:
            raise Unreadable(f"a product is a {type(module).__name__}, not a plain torch.nn.Linear")
        return Linear(self._tensor(module.weight), None if module.bias is None else self._tensor(module.bias))

    def _split(self, module: Any, heights: list[int]) -> list[Linear]:
        matrix, bias = self._linear(module)
        assert isinstance(matrix, Tensor)
        biases = [None] * len(heights) if bias is None else bias.split(heights)
        return list(map(Linear, matrix.split(heights), biases))

    def _tensor(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not nn.Parameter or not tensor.is_contiguous():
            raise Unreadable("a weight is not a plain, contiguous parameter")
        if (tensor.dtype, tensor.device) != (self._like.dtype, self._like.device):
            raise Unreadable("its weights differ in dtype or device")
        self.seen.add(id(tensor))
        return tensor.detach()
