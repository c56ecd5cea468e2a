"""The attention kernel by itself, for models whose own modules have filled the cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from logitless.decode.stack import reference, tiles
from logitless.decode.stack.layers import Attention, Cache
from logitless.kernels.support import unsupported
from logitless.verify.rule import compare
from logitless.verify.selftest import Results, first_use, rehearsed


class Variant(NamedTuple):
    """What selects a different build of the kernel."""

    device: torch.device
    dtype: torch.dtype
    query_heads: int
    key_heads: int
    width: int


def serves(queries: Tensor, cache: Cache) -> bool:
    """Whether `attend_cached` takes these `[batch, heads, rows, width]` queries and this cache."""
    (keys, values), device, dtype = cache, queries.device, queries.dtype
    if not (dtype is keys.dtype is values.dtype and keys.is_contiguous() and values.is_contiguous()):
        return False
    _, heads, _, width = shape = keys.shape
    if shape != values.shape or not tiles.takes_heads(width) or unsupported(device, dtype):
        return False
    return not first_use(
        self_test, "attention", Variant(device, dtype, queries.shape[1], heads, width), device
    )


def attend_cached(queries: Tensor, attention: Attention, cache: Cache, lengths: Tensor) -> Tensor:
    """`[batch, rows, heads, width]`, for rows that lie from each length on. Call it on the current device."""
    from logitless.decode.stack.attention import attend_only

    queries = queries.transpose(1, 2).contiguous()
    return attend_only(cache, queries, attention, lengths).view_as(queries)


def self_test(path: str, variant: Variant) -> Results:
    device, dtype, query_heads, key_heads, width = variant
    generator = torch.Generator("cpu").manual_seed(0)
    queries, *cache = (
        torch.randn(2, *shape, width, generator=generator, device="cpu", dtype=torch.float32).to(
            device, dtype
        )
        for shape in ((query_heads, 3), (key_heads, 96), (key_heads, 96))
    )
    lengths, attention = torch.tensor([90, 4], device=device), Attention(width**-0.5, None, window=70)
    result = rehearsed(lambda: attend_cached(queries, attention, Cache(*cache), lengths), device)
    stock, truth = (
        reference.mixed(
            queries.transpose(1, 2).to(kind), attention, Cache(*(x.to(kind) for x in cache)), lengths
        )
        for kind in (dtype, torch.float32)
    )
    return {"attention": compare(result.flatten(2), stock, truth)}
