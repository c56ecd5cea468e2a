"""A drafter's modules, under their published names. Block rows are `[batch, blocks, rows, dim]`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from logitless.decode.stack.packed import Matrix, PackedMatrix
from logitless.dflash.config import DrafterConfig

_INITIAL_SPREAD = 0.02


def _random(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).normal_(std=_INITIAL_SPREAD))


class Projection(nn.Module):
    """A linear layer whose `matrix` is dense or packed."""

    codes: Tensor
    scale_bits: Tensor

    def __init__(self, width: int, rows: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = _random(rows, width)
        self.bias = nn.Parameter(torch.zeros(rows)) if bias else None
        self.bits: int | None = None

    @property
    def matrix(self) -> Matrix:
        if self.bits is None:
            return self.weight
        return PackedMatrix(self.codes, self.scale_bits.view(torch.bfloat16), self.bits)

    def unpack(self, dtype: torch.dtype) -> None:
        if isinstance(matrix := self.matrix, PackedMatrix):
            self.weight, self.bits = nn.Parameter(matrix.dense(dtype), False), None
            del self.codes, self.scale_bits

    def hold(self, packed: PackedMatrix) -> None:
        del self.weight
        self.bits = packed.bits
        self.register_buffer("codes", packed.codes)
        self.register_buffer("scale_bits", packed.scales.view(torch.int16))  # so that no cast touches them

    def forward(self, x: Tensor) -> Tensor:
        matrix = self.matrix
        return F.linear(x, matrix if isinstance(matrix, Tensor) else matrix.dense(x.dtype), self.bias)


class Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, eps=self.eps) * self.weight.to(x.dtype)


class Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, config: DrafterConfig) -> "Rotation":
        """For `[batch, rows]` positions."""
        pairs = torch.arange(0, config.head_dim, 2, device=positions.device, dtype=torch.float32)
        angles = positions[:, None, :, None] * (1 / config.rope_theta ** (pairs / config.head_dim))
        return cls(angles.cos(), angles.sin())

    def __call__(self, heads: Tensor) -> Tensor:
        (y, z), cos, sin = heads.chunk(2, -1), self.cos.to(heads.dtype), self.sin.to(heads.dtype)
        return torch.cat([y * cos - z * sin, z * cos + y * sin], -1)


class Attention(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        dim, width, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.q_proj = Projection(dim, config.num_attention_heads * width, bias)
        self.k_proj = Projection(dim, config.num_key_value_heads * width, bias)
        self.v_proj = Projection(dim, config.num_key_value_heads * width, bias)
        self.o_proj = Projection(config.num_attention_heads * width, dim, bias)
        self.q_norm, self.k_norm = Norm(width, config.rms_norm_eps), Norm(width, config.rms_norm_eps)
        self.width = width

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self.width)).transpose(1, 2)

    def keys_and_values(self, x: Tensor, rotate: Rotation) -> tuple[Tensor, Tensor]:
        """From `[batch, rows, dim]` to `[batch, key heads, rows, head width]`."""
        return rotate(self.k_norm(self._heads(self.k_proj(x)))), self._heads(self.v_proj(x))

    def forward(self, x: Tensor, rotate: Rotation, context: tuple[Tensor, Tensor], visible: Tensor) -> Tensor:
        rows = x.flatten(1, 2)
        queries = rotate(self.q_norm(self._heads(self.q_proj(rows))))
        pairs = zip(context, self.keys_and_values(rows, rotate), strict=True)
        keys, values = (torch.cat(pair, 2) for pair in pairs)
        if (
            sharing := queries.shape[1] // keys.shape[1]
        ) > 1:  # masked, `enable_gqa` takes the slowest kernel
            keys, values = keys.repeat_interleave(sharing, 1), values.repeat_interleave(sharing, 1)
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible[:, None])
        return self.o_proj(mixed.transpose(1, 2).flatten(2)).view(x.shape)


class Mlp(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = Projection(config.hidden_size, config.intermediate_size)
        self.up_proj = Projection(config.hidden_size, config.intermediate_size)
        self.down_proj = Projection(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Convolution(nn.Module):
    """Mixes each row with those just before it in its block, on the way into a sublayer and out of it."""

    def __init__(self, dim: int, reach: int, group: int) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.zeros(2, reach, dim))
        self.kernel_projection = Projection(dim, 2 * reach * (dim // group))
        with torch.no_grad():  # it starts as the identity
            self.base_kernel[:, 0] = 1
            self.kernel_projection.weight.zero_()

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        offsets = self.kernel_projection(x).unflatten(-1, (2, self.base_kernel.shape[1], -1, 1))
        bases = self.base_kernel.to(offsets.dtype).unflatten(-1, (offsets.shape[-2], -1))
        entering, leaving = zip(bases, offsets.unbind(3), strict=True)
        return _convolved(sublayer(_convolved(x.to(offsets.dtype), *entering)), *leaving)


def _convolved(x: Tensor, base: Tensor, offsets: Tensor) -> Tensor:
    groups = x.unflatten(-1, base.shape[1:])
    own, *earlier = (b + offset for b, offset in zip(base, offsets.unbind(3), strict=True))
    total = own * groups
    for back, factors in enumerate(earlier, 1):
        total = total.addcmul(factors, F.pad(groups, (0, 0, 0, 0, back, 0))[:, :, : x.shape[2]])
    return total.flatten(-2)


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        dim, reach, group = config.hidden_size, config.conv_kernel_size, config.conv_group_size
        self.input_layernorm = Norm(dim, config.rms_norm_eps)
        self.post_attention_layernorm = Norm(dim, config.rms_norm_eps)
        self.self_attn, self.mlp = Attention(config), Mlp(config)
        self.attention_conv = Convolution(dim, reach, group) if reach and group else None
        self.mlp_conv = Convolution(dim, reach, group) if reach and group else None

    def forward(self, x: Tensor, rotate: Rotation, context: tuple[Tensor, Tensor], visible: Tensor) -> Tensor:
        def attend(rows: Tensor) -> Tensor:
            return self.self_attn(rows, rotate, context, visible)

        for norm, convolution, sublayer in (
            (self.input_layernorm, self.attention_conv, attend),
            (self.post_attention_layernorm, self.mlp_conv, self.mlp),
        ):
            x = x + (convolution(norm(x), sublayer) if convolution else sublayer(norm(x)))
        return x


class Selector(nn.Module):
    """Scores how well each candidate follows the token before it."""

    def __init__(self, vocab: int, dim: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = _random(vocab, rank)
        self.successor_codebook = nn.Parameter(torch.zeros(vocab, rank))  # it starts without an opinion
        self.hidden_projection = Projection(dim, rank)

    def forward(self, projected: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """Float32 `[..., candidates]`, from `hidden_projection`'s `[..., rank]` rows and `[...]` tokens."""
        wanted = F.embedding(previous, self.predecessor_codebook).float() * projected
        return (F.embedding(candidates, self.successor_codebook) * wanted[..., None, :]).sum(-1)
