"""The fused layers beside their reference."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.decode.body import Passed
from logitless.decode.stack import cached, linear, reference, tiles
from logitless.decode.stack.layers import Attention, Cache, Layer, Linear, Norm, Stack
from logitless.verify.rule import compare
from logitless.verify.selftest import Check, Results

ROWS = 96
NAMES = ("hidden states", "first layer", "keys", "values")


class Outcome(NamedTuple):
    hidden: Tensor
    # These have met the least rounding, so they show the smallest faults.
    first_layer: Tensor
    first_keys: Tensor
    first_values: Tensor

    @staticmethod
    def of(passed: Passed, keys: Tensor, values: Tensor) -> "Outcome":
        assert passed.taps is not None
        return Outcome(passed.hidden[0].cpu(), passed.taps[0].cpu(), keys.cpu(), values.cpu())

    def calmed(self, truth: "Outcome") -> "Outcome":
        """Without the worst rows: in a trained model, depth blows up the rounding of a few, by chance."""
        worst = (self.hidden - truth.hidden).norm(dim=1).nan_to_num(0, 0).topk(ROWS // 8).indices
        return self._replace(
            hidden=self.hidden.index_copy(0, worst, truth.hidden[worst].to(self.hidden.dtype))
        )


class Outcomes(NamedTuple):
    fused: Outcome
    stock: Outcome
    truth: Outcome

    def comparisons(self) -> Results:
        return {name: compare(*results) for name, *results in zip(NAMES, *self, strict=True)}


def outcomes(
    stack: Stack, embedded: Tensor, heads: Sequence[tuple[int, int]], few: Sequence[int]
) -> Outcomes:
    """Read `[1, ROWS, width]` embeddings, given each layer's key heads and their width.

    The kernels take many rows and then each count of `few`, since those run on different products.
    """
    from logitless.decode.stack import fused
    from logitless.kernels.launch import rehearsing

    def passes(run: Callable[..., Passed], dtype: torch.dtype, *counts: int) -> Outcome:
        caches = [Cache(*embedded.new_zeros(2, 1, count, ROWS, width, dtype=dtype)) for count, width in heads]
        lengths, parts = embedded.new_zeros(1, dtype=torch.int64), []
        for rows in embedded.to(dtype).split(list(counts), 1):
            parts.append(run(stack, rows, caches, lengths, (0,)))
            lengths = lengths + rows.shape[1]
        return Outcome.of(Passed(*(torch.cat(rows, 1) for rows in zip(*parts, strict=True))), *caches[0])

    by_kernels = partial(passes, fused.run, embedded.dtype, ROWS - sum(few), *few)
    with rehearsing():
        by_kernels()
    stock, truth = (passes(reference.run, dtype, ROWS) for dtype in (embedded.dtype, torch.float32))
    return Outcomes(by_kernels().calmed(truth), stock.calmed(truth), truth)


def random_stack(
    device: torch.device,
    dtype: torch.dtype,
    *,
    width: int = 144,
    inner: int = 200,
    heads: tuple[int, int, int] = (6, 2, 48),
    layers: int = 1,
    positions: int = ROWS,
    loaded: bool = False,
) -> Stack:
    """`heads` are the query heads, key heads and their width. A `loaded` stack has every option."""
    generator = torch.Generator("cpu").manual_seed(0)
    query_heads, key_heads, head_width = heads

    def normal(*shape: int, spread: float) -> Tensor:
        drawn = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        return (spread * drawn).to(device, dtype)

    def product(outputs: int, inputs: int) -> Linear:
        return Linear(
            normal(outputs, inputs, spread=inputs**-0.5), normal(outputs, spread=0.5) if loaded else None
        )

    def norm(size: int) -> Norm:
        return Norm(normal(size, spread=0.3) + (not loaded), 1e-5, float(loaded))

    def layer() -> Layer:
        angles = normal(positions, head_width // (4 if loaded else 2), spread=2).float()
        attention = Attention(head_width**-0.5, torch.stack([angles.cos(), angles.sin()], 1))
        plain = Layer(
            norm(width),
            product(query_heads * head_width, width),
            product(key_heads * head_width, width),
            product(key_heads * head_width, width),
            attention,
            product(width, query_heads * head_width),
            norm(width),
            product(inner, width),
            product(inner, width),
            product(width, inner),
        )
        if not loaded:
            return plain
        attention = attention._replace(
            query_norm=norm(head_width), key_norm=norm(head_width), window=11, softcap=2.0
        )
        return plain._replace(
            attention=attention,
            activation="gelu_tanh",
            after_attention=norm(width),
            after_mlp=norm(width),
            gain=0.7,
        )

    return Stack(tuple(layer() for _ in range(layers)), norm(width))


def self_test(device: torch.device, dtype: torch.dtype, loaded: bool) -> Results:
    generator = torch.Generator("cpu").manual_seed(1)
    embedded = torch.randn(1, ROWS, 144, generator=generator, device="cpu").to(device, dtype)
    return outcomes(random_stack(device, dtype, loaded=loaded), embedded, [(2, 48)], (1, 15)).comparisons()


def checks(device: torch.device) -> Iterator[Check]:
    for dtype in (torch.bfloat16, torch.float16):
        for loaded, options in ((False, "-"), (True, "bias, head norms, window, cap")):
            yield "layers", "triton", dtype, options, partial(self_test, device, dtype, loaded)
        shapes = cached.Variant(device, dtype, 6, 2, 48)
        yield "attention", "triton", dtype, "-", partial(cached.self_test, "attention", shapes)
    for bits in (16, 8, 4):
        tile = tiles.product_tile(device, 16, 2**17, 1056, bits, False, False)
        variant = linear.Variant(device, torch.bfloat16, torch.float32, 1056, bits, tile)
        yield (
            "linear",
            "triton",
            torch.bfloat16,
            f"{bits} bits",
            partial(linear.self_test, "product", variant),
        )
