"""transformers' `sdpa` attention for steps over a static cache: our kernel, or shared key heads uncopied."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from logitless.decode.stack import cached
from logitless.decode.stack.layers import Attention, Cache
from logitless.integrations.decoding.cache import reach_of

GROUPED = "logitless_sdpa"


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    mask = attention_mask
    batch, heads, rows, width = query.shape
    plain = kwargs.get("position_bias") is None and not kwargs.get("dropout")
    if mask is None or mask.shape[1] != 1 or rows == key.shape[2] or not plain:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    scale, cache = kwargs.get("scaling") or width**-0.5, Cache(key, value)
    if (reach := reach_of(mask)) and cached.serves(query, cache):
        attention = Attention(float(scale), None, window=reach.window)
        return cached.attend_cached(query, attention, cache, reach.lengths), None
    group = heads // key.shape[1]  # the queries that share a key head become rows of one head
    query = query.reshape(batch, -1, group * rows, width)
    if query.is_cuda and query.dtype is key.dtype is value.dtype and mask.is_floating_point():
        mixed = _by_products(query, key, value, mask, scale)
    else:
        mask = mask if rows == 1 else mask.repeat(1, 1, group, 1)
        mixed = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return mixed.reshape(batch, heads, rows, -1).transpose(1, 2).contiguous(), None


def _by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The fused kernel that takes a mask gives all of a head's keys to one block, and idles the rest."""
    widened: Any = {} if query.dtype is torch.float32 else {"out_dtype": torch.float32}
    scores = torch.bmm(query.flatten(0, 1), key.flatten(0, 1).mT, **widened)
    masked = torch.add(mask, scores.view(len(query), -1, *mask.shape[2:]), alpha=scale)
    return torch.bmm(masked.softmax(-1).to(value.dtype).view_as(scores), value.flatten(0, 1))


def _prompt_mask(**options: Any) -> Tensor | None:
    """Stock builds a causal mask only while a graph records, which would change the kernel and its bits."""
    window = options.get("local_size")
    causal = options["mask_function"] is causal_mask_function or (window and options["kv_length"] < window)
    if causal and options["attention_mask"] is None and options.get("allow_is_causal_skip"):
        return None
    return sdpa_mask(**options | {"allow_is_causal_skip": False})


AttentionInterface.register(GROUPED, _attend)
AttentionMaskInterface.register(GROUPED, _prompt_mask)
