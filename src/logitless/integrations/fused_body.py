"""Decoding steps of a Llama-shaped transformers model on the fused layers."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.decode.body import Body, Passed
from logitless.decode.stack import selftest, tiles
from logitless.decode.stack.layers import Cache, Stack
from logitless.integrations.decoding.body import ModuleBody
from logitless.integrations.decoding.layout import Layout
from logitless.integrations.stack_reading import Unreadable, embed, read_stack
from logitless.integrations.tail import Tail
from logitless.kernels.support import on_device, unsupported
from logitless.verify.rule import compare, relative_error
from logitless.verify.selftest import Results, first_use

_OTHER_ROUNDING = 3  # how much further from float32 the model's own layers may land than our reference


class FusedBody:
    """See `Body`. It shares the cache of `body`, which reads the prompts."""

    def __init__(self, model: Any, stack: Stack, body: Body, taps: Sequence[int]) -> None:
        self.capacity, self.keys, self.values = body.capacity, body.keys, body.values
        self._stack, self._embed, self._body, self._taps = stack, embed(model), body, tuple(taps)

    def prefill(self, tokens: Tensor, lengths: Tensor) -> Passed:
        return self._body.prefill(tokens, lengths)

    @torch.no_grad()
    def extend(self, tokens: Tensor, lengths: Tensor) -> Passed:
        from logitless.decode.stack import fused

        caches = list(map(Cache, self.keys, self.values))
        return fused.run(self._stack, self._embed(tokens), caches, lengths, self._taps)


class Fusion:
    """Puts a model's bodies on the fused layers. It reads the model again only for a larger capacity."""

    _variant: "_Variant"

    def __init__(self, model: Any, taps: Sequence[int] = ()) -> None:
        self._model, self._taps, self._positions = model, taps, 0

    def accelerated(self, body: Body) -> tuple[Body, str | None]:
        """A body on the fused layers, or the given one and the reason."""
        like = body.keys[0]
        counts = [len(like), 16] if self._taps else [len(like)]  # a step's rows, and a draft's
        few = frozenset(tiles.row_tile(count) for count in counts if count <= tiles.MOST_ROWS)
        if reason := unsupported(like.device, like.dtype):
            return body, reason
        try:
            if body.capacity > self._positions:
                self._read(body)
            reason = first_use(_trial, "layer", self._variant._replace(few=few), like.device)
        except Unreadable as error:
            reason = str(error)
        except torch.OutOfMemoryError:
            reason = "there is too little free memory for their trial"
        return body if reason else FusedBody(self._model, self._stack, body, self._taps), reason

    def _read(self, body: Body) -> None:
        model = self._model
        self._stack = read_stack(model, body.capacity)
        code = frozenset(type(module).forward for module in model.modules())
        heads = tuple((keys.shape[1], keys.shape[3]) for keys in body.keys)
        self._variant = _Variant(weakref.ref(model), code, heads, _outline(self._stack), frozenset())
        self._positions = body.capacity


class _Variant(NamedTuple):
    """A model is tried again when anything but its weights' values has changed."""

    model: Any
    code: frozenset[Any]
    heads: tuple[tuple[int, int], ...]
    outline: Any  # only compared
    few: frozenset[int]


def _outline(part: Any) -> Any:
    if isinstance(part, Tensor):
        return part.shape[-1], part.dtype, part.device
    return tuple(map(_outline, part)) if isinstance(part, tuple) else part


@torch.no_grad()
def _trial(path: str, variant: _Variant) -> Results:
    """Judge both the kernels and the model's own layers by our reading of the model in float32."""
    model, rows = variant.model(), selftest.ROWS
    table = model.get_input_embeddings().weight
    generator = torch.Generator("cpu").manual_seed(0)
    tokens = torch.randint(len(table) // 2, (1, rows), generator=generator, device="cpu").to(table.device)
    examples = [table.new_empty(0, heads, 0, width) for heads, width in variant.heads]
    with on_device(table.device):
        layout = Layout(Tail(len(table), len(table)), examples, examples)
        body = ModuleBody(model, layout, taps=[0]).sized(1, rows)
        outcomes = selftest.outcomes(
            read_stack(model, rows), embed(model)(tokens), variant.heads, sorted(variant.few)
        )
        own = selftest.Outcome.of(
            body.prefill(tokens, tokens.new_full((1,), rows)), body.keys[0], body.values[0]
        )
    results = outcomes.comparisons()
    for name, result, stock, truth in zip(
        selftest.NAMES, own.calmed(outcomes.truth), *outcomes[1:], strict=True
    ):
        limit = _OTHER_ROUNDING * relative_error(stock, truth) + torch.finfo(stock.dtype).eps
        results[f"model's own {name}"] = compare(result, stock, truth, limit=limit)
    return results
