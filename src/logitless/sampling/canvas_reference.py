"""Acceptance, renoising and the stop in PyTorch: their definition, and their portable path."""

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.kernels.hashing import keyed_bits, stream_keys
from logitless.sampling.options import Options

RENOISE_INDEX = 2**31 - 2  # this and the next are past the indices of every draw's noise


def accept(entropy: Tensor, bound: float) -> Tensor:
    rising, order = entropy.where(entropy.isfinite(), torch.inf).sort(stable=True)
    before = F.pad(rising[:, :-1].cumsum(1), (1, 0))
    chosen = (before <= bound) & rising.isfinite()
    return torch.empty_like(chosen).scatter(1, order, chosen)


def renoise(tokens: Tensor, accepted: Tensor, vocab: int, options: Options) -> Tensor:
    by_row = options.by_row(len(tokens), tokens.device)
    keys = stream_keys(by_row.seed[:, None], by_row.step[:, None])
    # 63 bits, as the remainder of 32 would favour low ids measurably.
    high, low = keyed_bits(*keys, torch.arange(2, device=tokens.device) + RENOISE_INDEX).unbind(1)
    return tokens.where(accepted, (high << 31 ^ low) % vocab)


def should_stop(argmax: Tensor, entropy: Tensor, history: Tensor, threshold: float) -> Tensor:
    stable = (history == argmax).all(2).all(0)
    history.copy_(torch.cat([history, argmax[None]])[1:])
    return stable & (entropy.mean(1) < threshold)
