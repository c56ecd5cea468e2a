"""Stateless noise: a pure function of a seed and two coordinates."""

import triton
import triton.language as tl


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def uniform(seed: tl.tensor, stream: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Float32 in (0, 1], with 32-bit resolution near zero."""
    key = _scramble(_scramble(seed.to(tl.uint32)) + stream.to(tl.uint32))
    bits = _scramble(_scramble(index.to(tl.uint32)) ^ key)
    return (bits.to(tl.float32) + 0.5) * 2.0**-32
