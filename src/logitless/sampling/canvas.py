"""What a diffusion model does with a step's draws: accept some, renoise the rest, and stop.

None of the functions waits for the device, and each can be captured in a CUDA graph after one eager call.
"""

import math
import numbers

import torch
from torch import Tensor

from logitless.head import DTYPES, check_tensor
from logitless.kernels.support import on_device
from logitless.sampling.canvas_selftest import canvas_path
from logitless.sampling.options import Whole, checked_options


def accept(entropy: Tensor, *, entropy_bound: float = 0.1) -> Tensor:
    """Which positions of `[..., length]` canvases keep their draw, as a bool mask.

    In order of rising entropy, a position is accepted while the entropies before it sum to at most
    `entropy_bound`. Ties go by position. A position whose entropy is NaN or infinite is never accepted and
    does not count, so infinity leaves a position out.
    """
    rows = _entropy_rows(entropy)
    bound = _threshold("entropy_bound", entropy_bound)
    with on_device(entropy.device):
        return canvas_path(rows).accept(rows, bound).view(entropy.shape)


def renoise(
    tokens: Tensor, accepted: Tensor, *, vocab: int, seed: Whole | None = None, step: Whole = 0
) -> Tensor:
    """`tokens` where `accepted`, and uniform random ids below `vocab` elsewhere.

    `seed` and `step` are as in `sample`. The ids are independent of the draws made with the same two.
    """
    _check("tokens", tokens, torch.int64, tokens)
    _check("accepted", accepted, torch.bool, tokens)
    if not isinstance(vocab, numbers.Integral) or not 0 < vocab < 2**31:
        raise ValueError(f"vocab must be a whole number from 1 to 2**31 - 1, not {vocab!r}")
    options = checked_options(tokens.shape, tokens.device, 1.0, 0, 1.0, 0.0, seed, step)
    ids, kept = tokens.contiguous().view(-1), accepted.contiguous().view(-1)
    with on_device(tokens.device):
        return canvas_path(ids).renoise(ids, kept, int(vocab), options).view(tokens.shape)


def should_stop(
    argmax: Tensor, entropy: Tensor, history: Tensor, *, confidence_threshold: float = 0.005
) -> Tensor:
    """Which `[..., length]` canvases are stable and confident, as bool `[...]`.

    Args:
        history: The argmax canvases of the last steps, `[steps, ..., length]`, **updated in place**. Fill it
            with -1 to start. A canvas is stable if it equals them all; with no steps it always is.
        confidence_threshold: A canvas is confident if its mean entropy is below this.
    """
    rows = _entropy_rows(entropy)
    _check("argmax", argmax, torch.int64, entropy)
    _check("history", history, torch.int64, entropy, leading=1)
    if not history.is_contiguous():
        raise ValueError("history is updated in place, so it must be contiguous, and not an expanded view")
    threshold = _threshold("confidence_threshold", confidence_threshold)
    ids, past = argmax.contiguous().view(rows.shape), history.view(len(history), *rows.shape)
    with on_device(entropy.device):
        return canvas_path(rows).should_stop(ids, rows, past, threshold).view(entropy.shape[:-1])


def _entropy_rows(entropy: Tensor) -> Tensor:
    check_tensor("entropy", entropy)
    if entropy.dtype not in (*DTYPES, torch.float64):
        raise TypeError(f"entropy must hold floating-point numbers, not {entropy.dtype}")
    if entropy.ndim == 0 or entropy.shape[-1] == 0:
        raise ValueError(f"entropy must be [..., length], not {tuple(entropy.shape)}")
    return entropy.detach().float().contiguous().view(-1, entropy.shape[-1])


def _check(name: str, tensor: Tensor, dtype: torch.dtype, like: Tensor, leading: int = 0) -> None:
    check_tensor(name, tensor)
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device} but the canvas is on {like.device}")
    if tensor.shape[leading:] != like.shape:
        wanted = ", ".join(["steps"] * leading + [str(size) for size in like.shape])
        raise ValueError(f"{name} must be [{wanted}] like the canvas, not {tuple(tensor.shape)}")


def _threshold(name: str, value: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= value <= math.inf:
        raise ValueError(f"{name} must be at least 0, not {value}")
    return float(value)
