"""The PyTorch twin of `noise.py`. Unsigned 32-bit values are held in int64 tensors."""

import torch
from torch import Tensor

MASK = 2**32 - 1
ODD = 0x9E3779B9


def scramble(x: Tensor) -> Tensor:
    x = x & MASK
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & MASK
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & MASK
    return x ^ (x >> 16)


def stream_keys(seed: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    first = scramble(seed + scramble(step + ODD))
    second = scramble(((seed >> 32) + step * ODD) ^ first)
    return scramble(first + second), second


def keyed_bits(first: Tensor, second: Tensor, index: Tensor) -> Tensor:
    return scramble(scramble(index + first) ^ second)


def unit(bits: Tensor) -> Tensor:
    return (bits.to(torch.float32) + 0.5) * 2.0**-32
