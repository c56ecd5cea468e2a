"""From transformers' padded prompts to sequences that start at slot 0."""

from typing import NamedTuple

import torch
from torch import Tensor


class Prompts(NamedTuple):
    tokens: Tensor  # [batch, longest], padded on the right
    lengths: Tensor
    counts: list[int]  # the lengths again, on the host


def unpadded(input_ids: Tensor, attention_mask: Tensor | None, vocab: int, device: torch.device) -> Prompts:
    """Raises `ValueError` unless every prompt has tokens, all known, and padding only on its left."""
    if not isinstance(input_ids, Tensor) or not isinstance(attention_mask, Tensor | None):
        raise TypeError("input_ids and attention_mask must be tensors")
    if input_ids.ndim != 2 or 0 in input_ids.shape or input_ids.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            f"input_ids must be [batch, tokens] integers, not {input_ids.dtype} {list(input_ids.shape)}"
        )
    if attention_mask is not None and attention_mask.shape != input_ids.shape:
        raise ValueError("attention_mask must have the shape of input_ids")
    ids = input_ids.to("cpu", torch.int64)
    real = None if attention_mask is None else attention_mask.cpu() != 0
    batch, width = ids.shape
    if real is None or real.all():
        tokens, lengths = input_ids.long().contiguous(), torch.full((batch,), width, device="cpu")
    elif real[:, -1].all() and not (real[:, :-1] > real[:, 1:]).any():
        lengths = real.sum(1)
        columns = torch.arange(int(lengths.max()), device="cpu") + (width - lengths)[:, None]
        tokens = ids = ids.gather(1, columns.clamp_(max=width - 1))
    else:
        raise ValueError("every prompt must have a token, and be padded on the left only")
    lowest, highest = map(int, ids.aminmax())
    if lowest < 0 or highest >= vocab:
        raise ValueError(f"input_ids holds an id outside the model's {vocab} embeddings")
    return Prompts(tokens.to(device), lengths.to(device), lengths.tolist())
