"""A row's best noisy score so far, with its id, in one int64 whose maximum programs can take in any order."""

import triton
import triton.language as tl

from logitless.kernels.product import to_logits

_LAST_ID = tl.constexpr(2**31 - 1)
_WIDTH = tl.constexpr(1024)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Maps a float's bits to an integer of the same order, and back."""
    return tl.where(bits < 0, bits ^ _LAST_ID, bits)


@triton.jit
def enter(podium: tl.tensor, score: tl.tensor, entry: tl.tensor, occupied: tl.tensor) -> None:
    record = (_ordered(score.to(tl.int32, bitcast=True)).to(tl.int64) << 32) + (_LAST_ID - entry)
    if occupied:
        tl.atomic_max(podium, record, sem="relaxed")
    else:
        tl.store(podium, record)


@triton.jit
def score_to_beat(podium: tl.tensor) -> tl.tensor:
    """An atomic read, so that all threads of a program see one value."""
    record = tl.atomic_add(podium, 0, sem="relaxed")
    return _ordered((record >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def winner(podium: tl.tensor) -> tl.tensor:
    return _LAST_ID - (tl.load(podium) & _LAST_ID).to(tl.int32)


@triton.jit
def one_logit(
    weight: tl.tensor,
    hidden: tl.tensor,
    dim: tl.tensor,
    entry: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """An entry's float32 logit, and a value that it reaches in whatever order it is summed."""
    products = tl.zeros((_WIDTH,), tl.float32)
    sizes, row = products, weight + entry.to(tl.int64) * dim
    for start in tl.range(0, dim, _WIDTH, loop_unroll_factor=4):
        k = start + tl.arange(0, _WIDTH)
        product = tl.load(row + k, k < dim, 0.0).to(tl.float32) * tl.load(hidden + k, k < dim, 0.0)
        products, sizes = products + product, sizes + tl.abs(product)
    total, rounding = tl.sum(products), tl.sum(sizes) * (dim * 1.25 + 128) * 2**-23
    least = total - tl.where(scale < 0, -rounding, rounding)
    return to_logits(total, entry, bias, scale, softcap), to_logits(least, entry, bias, scale, softcap)
