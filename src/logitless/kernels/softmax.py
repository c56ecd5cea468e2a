"""The running softmax. A partial result is a log-sum-exp, and -inf stands for nothing."""

import triton
import triton.language as tl

from logitless.kernels.product import LOG2E

NOTHING = tl.constexpr(float("-inf"))
LOWEST = tl.constexpr(-1e30)


@triton.jit
def shifted_exp(logits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`exp(logits - top)` and a finite `top`, along the last axis. NaN and +inf give NaN."""
    top = tl.maximum(tl.max(logits, -1), LOWEST)
    return tl.exp2(logits * LOG2E - tl.expand_dims(top * LOG2E, -1)), top


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + exp(x))`, with relative accuracy however small it is."""
    e = tl.exp(-tl.abs(x))
    excess = tl.where(e < 1 / 32, e * (1 - e * (1 / 2 - e * (1 / 3 - e / 4))), tl.log(1 + e))
    return tl.where(x > 0, x, 0.0) + excess


@triton.jit
def advance(logits: tl.tensor, top: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Raise a finite running `top` over the last axis: the new one, the terms, and the old terms' decay."""
    new_top = tl.maximum(top, tl.max(logits, -1))
    return new_top, tl.exp(logits - tl.expand_dims(new_top, -1)), tl.exp(top - new_top)


@triton.jit
def log_sum_exp(logits: tl.tensor, so_far: tl.tensor) -> tl.tensor:
    """Extend a running log-sum-exp by the last axis of `logits`."""
    exps, top = shifted_exp(logits)
    return log_add_exp(so_far, top + tl.log(tl.sum(exps, -1)))


@triton.jit
def log_add_exp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    top = tl.maximum(tl.maximum(a, b), LOWEST)
    return top + tl.log(tl.exp(a - top) + tl.exp(b - top))


@triton.jit
def part_entropy(logits: tl.tensor, masses: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The entropy within a part whose `masses`, relative to `exp(top)`, add up to `total`."""
    mean = tl.sum(masses * tl.maximum(logits - top[:, None], -200.0), 1) / total
    return tl.where(total == 0, 0.0, tl.log(total) - mean)


@triton.jit
def entropy_share(part_lse: tl.tensor, entropy: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """What a part with this entropy of its own adds to the entropy of a whole."""
    return tl.where(part_lse == NOTHING, 0.0, tl.exp(part_lse - lse) * (entropy + (lse - part_lse)))


@triton.jit
def best_of(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's greatest value, and the lowest id that has it, as a float."""
    top = tl.max(values, 1)
    return top, tl.min(tl.where(values == top[:, None], ids, 2**24 - 1), 1).to(tl.float32)


@triton.jit
def better(
    top: tl.tensor, best: tl.tensor, other_top: tl.tensor, other_best: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    wins = (other_top > top) | ((other_top == top) & (other_best < best))
    return tl.where(wins, other_top, top), tl.where(wins, other_best, best)
