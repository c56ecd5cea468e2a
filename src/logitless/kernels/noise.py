"""Stateless noise: a pure function of a seed and two coordinates. `hashing.py` is its PyTorch twin."""

import triton
import triton.language as tl

from logitless.kernels import hashing

_ODD = tl.constexpr(hashing.ODD)


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def unit(bits: tl.tensor) -> tl.tensor:
    """Float32 in (0, 1], with 32-bit resolution near zero."""
    return (bits.to(tl.float32) + 0.5) * 2.0**-32


@triton.jit
def uniform(seed: tl.tensor, stream: tl.tensor, index: tl.tensor) -> tl.tensor:
    key = scramble(scramble(seed.to(tl.uint32)) + stream.to(tl.uint32))
    return unit(scramble(scramble(index.to(tl.uint32)) ^ key))


@triton.jit
def stream_keys(seed: tl.tensor, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two words for a 64-bit seed and a step. One word would give the same stream every 65,536 or so."""
    step = step.to(tl.uint32)
    first = scramble(seed.to(tl.uint32) + scramble(step + _ODD))
    second = scramble(((seed >> 32).to(tl.uint32) + step * _ODD) ^ first)
    return scramble(first + second), second


@triton.jit
def keyed_bits(first: tl.tensor, second: tl.tensor, index: tl.tensor) -> tl.tensor:
    return scramble(scramble(index.to(tl.uint32) + first) ^ second)
