from unittest import mock

import torch
from drafters import SECOND, random_drafter

from logitless.decode.stack import cached, selftest, tiles
from logitless.decode.stack.layers import Attention, Cache, Linear
from logitless.decode.stack.packed import pack_matrix

HOMES = ("logitless.decode.stack", "logitless.dflash.fused")


def launch():
    """The widest heads with every option, a DFlash 2 drafter, and the products with the largest tiles."""
    from logitless.decode.stack import fused, product, rowwise
    from logitless.dflash.fused import FusedContext
    from logitless.kernels.launch import rehearsing

    cpu, dtype, lengths = torch.device("cpu"), torch.bfloat16, torch.zeros(1, dtype=torch.int64)
    stack = selftest.random_stack(cpu, dtype, width=1024, inner=1024, heads=(4, 1, 256), loaded=True)
    x = torch.zeros(16, 1024, dtype=dtype)
    overlap = tiles.tiles_for(cpu).copy_engine
    # Uncached, as the same device stands for each architecture in turn.
    product_tile, attention_tile = tiles.product_tile.__wrapped__, tiles.attention_tile.__wrapped__
    shared = attention_tile(cpu, 1, 4, 256, 128, 1)._replace(parts=2)
    with (
        rehearsing(),
        mock.patch.multiple(
            tiles, overlaps=lambda _: overlap, attention_tile=lambda *_: shared, product_tile=product_tile
        ),
    ):
        fused.run(stack, x[None], [Cache(*torch.zeros(2, 1, 1, 128, 256, dtype=dtype))], lengths)
        cache = Cache(*torch.zeros(2, 1, 1, 128, 256, dtype=dtype))
        cached.attend_cached(x.view(1, 4, 16, 256), Attention(1.0, None), cache, lengths)
        rowwise.gated(x, x, "silu")
        context = FusedContext(random_drafter(**SECOND).to(dtype), x[:4, :64], 1, 16)
        context.add(x[None, :, :128], lengths)
        context.block(lengths, lengths)
        wide = torch.zeros(16, 4096, dtype=dtype)
        for bits in (16, 8, 4):
            linear = Linear(wide if bits == 16 else pack_matrix(wide, bits))
            tile = tiles.product_tile(cpu, tiles.MOST_ROWS, 2**15, 4096, bits, True, False)
            product.product(wide, [linear, linear], dtype, activation="silu", tile=tile)
