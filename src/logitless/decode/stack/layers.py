"""What a stack of layers is made of. The tensors are a model's own, and are read in place."""

from typing import NamedTuple

from torch import Tensor

from logitless.decode.stack.packed import Matrix


class Linear(NamedTuple):
    matrix: Matrix
    bias: Tensor | None = None


class Norm(NamedTuple):
    """Root-mean-square normalization, times `offset + weight`."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0


class Attention(NamedTuple):
    """Everything between the query, key and value products and the output product."""

    scale: float
    # Float32 [positions, 2, pairs]: cosines and sines. Channel i turns with channel i + pairs.
    rotation: Tensor | None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    window: int | None = None  # keys at this distance or more are hidden
    softcap: float | None = None
    causal: bool = True
    aside: bool = False  # the rows are kept in the cache's last slots, and leave their own as they are


class Layer(NamedTuple):
    before_attention: Norm
    query: Linear
    key: Linear
    value: Linear
    attention: Attention
    output: Linear
    before_mlp: Norm
    gate: Linear
    up: Linear
    down: Linear
    activation: str = "silu"  # or "gelu_tanh"
    after_attention: Norm | None = None
    after_mlp: Norm | None = None
    gain: float = 1.0  # on what each sublayer adds to the residual stream


class Stack(NamedTuple):
    layers: tuple[Layer, ...]
    final_norm: Norm


class Cache(NamedTuple):
    """One layer's contiguous `[batch, key heads, capacity, head width]` keys and values."""

    keys: Tensor
    values: Tensor
