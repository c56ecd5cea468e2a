"""The running softmax. A partial result is a log-sum-exp, and -inf stands for nothing."""

import triton
import triton.language as tl

from logitless.kernels.product import LOG2E

NOTHING = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def shifted_exp(logits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`exp(logits - top)` and a finite `top`, along the last axis. NaN and +inf give NaN."""
    top = tl.maximum(tl.max(logits, -1), _LOWEST)
    return tl.exp2(logits * LOG2E - tl.expand_dims(top * LOG2E, -1)), top


@triton.jit
def log1p_exp_negative(x: tl.tensor) -> tl.tensor:
    """`log(1 + exp(-x))` for x >= 0, with relative accuracy however small it is."""
    e = tl.exp(-x)
    return tl.where(e < 1 / 32, e * (1 - e * (1 / 2 - e * (1 / 3 - e / 4))), tl.log(1 + e))


@triton.jit
def log_sum_exp(logits: tl.tensor, so_far: tl.tensor) -> tl.tensor:
    """Extend a running log-sum-exp by the last axis of `logits`."""
    exps, top = shifted_exp(logits)
    return log_add_exp(so_far, top + tl.log(tl.sum(exps, -1)))


@triton.jit
def log_add_exp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    top = tl.maximum(tl.maximum(a, b), _LOWEST)
    return top + tl.log(tl.exp(a - top) + tl.exp(b - top))
