"""The denoising step in PyTorch, and its definition."""

import torch
from torch import Tensor

from logitless.head import Head, product32
from logitless.sampling import portable, reference
from logitless.sampling.denoising.result import Denoised
from logitless.sampling.options import COLDEST, Options

_ELEMENTS = 2**23  # logits held at a time


def defined(head: Head, hidden: Tensor, options: Options, dtype: torch.dtype = torch.float64) -> Denoised:
    """In a 16-bit `dtype` this rounds as stock does: the head's product, and the probabilities."""
    wide, (own, greedy) = torch.promote_types(dtype, torch.float32), _by_row(options, hidden)
    logits = reference.logits(head, hidden, dtype, wide)
    drawn = reference.draw(logits - logits.amax(1, keepdim=True), own, wide)
    assert drawn.entropy is not None
    soft = _probabilities(logits, own.temperature).to(dtype) @ head.weight.to(dtype)
    return Denoised(drawn.argmax.where(greedy, drawn.tokens), drawn.argmax, drawn.entropy, soft)


def denoise(head: Head, hidden: Tensor, options: Options) -> Denoised:
    out, height = Denoised.unwritten(hidden), max(1, _ELEMENTS // head.vocab)
    by_row, greedy = _by_row(options, hidden)
    for start in range(0, len(hidden), height):
        span = slice(start, start + height)
        own = options._replace(temperature=by_row.temperature, seed=by_row.seed).of_rows(span)
        logits = portable.logits(head, hidden[span])
        drawn = portable.draw(logits, own, True)
        assert drawn.entropy is not None
        out.tokens[span] = drawn.argmax.where(greedy[span], drawn.tokens)
        out.argmax[span], out.entropy[span] = drawn.argmax, drawn.entropy
        # Float16 would lose faint probabilities. Only CUDA has room above for the lifted sums.
        lift = 2**14 if hidden.is_cuda else 1
        lifted = _probabilities(logits, own.temperature).mul_(lift).to(hidden.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            soft = product32(lifted, head.weight) / lift
        out.soft_embeddings[span] = soft.where(drawn.ok[:, None], torch.nan)
    return out


def _by_row(options: Options, hidden: Tensor) -> tuple[Options, Tensor]:
    """The options with the coldest temperature in place of 0, and where it was 0."""
    own = options.by_row(len(hidden), hidden.device)
    greedy = own.temperature == 0
    return own._replace(temperature=own.temperature.masked_fill(greedy, COLDEST)), greedy


def _probabilities(logits: Tensor, temperature: Tensor) -> Tensor:
    return (logits - logits.amax(1, keepdim=True)).div_(temperature.clamp(min=COLDEST)[:, None]).softmax(1)
