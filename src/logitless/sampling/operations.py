"""Chooses between the Triton and portable paths. While torch.compile traces, each is one custom op."""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.custom_ops import custom_op
from logitless.kernels.support import on_device
from logitless.sampling import portable, rounded
from logitless.sampling.bits import most_listed
from logitless.sampling.layout import Codes
from logitless.sampling.options import ARGMAX, MASSES, Options, Sampled
from logitless.sampling.penalties import Penalties
from logitless.sampling.selftest import head_obstacle, logits_obstacle


@cache
def kernels(name: str) -> Any:
    """A module of this package that needs Triton. An import statement takes microseconds each time."""
    return import_module(f"logitless.sampling.{name}")


def draw_from_logits(logits: Tensor, options: Options, stats: bool) -> Sampled:
    if torch.compiler.is_compiling():
        return Sampled(*_draw_op(logits.detach(), *options.split(), stats))
    rows, vocab = logits.shape
    needs = options.needs(vocab, stats)
    if rows == 0 or logits_obstacle(logits, needs):
        return portable.draw(logits.detach(), options, stats)
    return kernels("draw_kernels").draw(
        options, logits if logits.stride(1) == 1 else logits.contiguous(), needs
    )


def exact_logits(head: Head, hidden: Tensor, penalties: Penalties) -> Tensor:
    if torch.compiler.is_compiling():
        return _logits_op(hidden, *head[:4], *penalties)
    if len(hidden) == 0 or head_obstacle(head, 16, len(hidden), penalties, ARGMAX):
        return penalties.apply(portable.logits(head, hidden))
    with on_device(hidden.device):
        return kernels("packed.engine").logits_of(contiguous(head), hidden, penalties)


def draw_from_hidden(
    head: Head,
    packed: Codes | None,
    frugal: bool,
    hidden: Tensor,
    penalties: Penalties,
    options: Options,
    stats: bool,
) -> Sampled:
    if torch.compiler.is_compiling():
        codes = split_codes(packed)
        return Sampled(
            *_draw_hidden_op(hidden, *head[:4], *penalties, *codes, frugal, *options.split(), stats)
        )
    rows, needs = hidden.shape[0], options.needs(head.vocab, stats)
    most = 0 if packed is None or needs >= MASSES else most_listed(head, packed.bits, rows, frugal)
    if rows == 0 or head_obstacle(head, packed.bits if packed and most else 16, rows, penalties, needs):
        if rounded.serves(hidden, needs):
            return rounded.draw(head, hidden, penalties, options)
        return draw_from_logits(exact_logits(head, hidden, penalties), options, stats)
    engine = kernels("packed.engine")
    if most:
        return engine.draw_screened(options, contiguous(head), packed, hidden, penalties, needs, most)
    return engine.draw_whole(options, contiguous(head), hidden, penalties, needs)


def contiguous(head: Head) -> Head:
    if head.weight.is_contiguous() and (head.bias is None or head.bias.is_contiguous()):
        return head
    return Head(head.weight.contiguous(), None if head.bias is None else head.bias.contiguous(), *head[2:])


def split_codes(packed: Codes | None) -> tuple[list[Tensor], int]:
    """As a custom op takes them."""
    return ([], 16) if packed is None else (list(packed[:4]), packed.bits)


def joined_codes(tensors: list[Tensor], bits: int) -> Codes | None:
    return Codes._make([*tensors, bits]) if tensors else None


def _present(result: Sampled) -> list[Tensor]:
    return [x for x in result if x is not None]


def _unwritten(rows: Tensor, *rest: Any) -> list[Tensor]:
    return _present(Sampled.unwritten(rows, rest[-1]))


@custom_op("draw", _unwritten)
def _draw_op(
    logits: Tensor, options: list[Tensor | None], reals: list[float], wholes: list[int], stats: bool
) -> list[Tensor]:
    return _present(draw_from_logits(logits, Options.joined(options, reals, wholes), stats))


@custom_op("draw_from_hidden", _unwritten)
def _draw_hidden_op(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    suppress: Tensor | None,
    seen: Tensor | None,
    penalty: float,
    packed: list[Tensor],
    bits: int,
    frugal: bool,
    options: list[Tensor | None],
    reals: list[float],
    wholes: list[int],
    stats: bool,
) -> list[Tensor]:
    head, penalties = Head(weight, bias, scale, softcap), Penalties(suppress, seen, penalty)
    codes, own = joined_codes(packed, bits), Options.joined(options, reals, wholes)
    return _present(draw_from_hidden(head, codes, frugal, hidden, penalties, own, stats))


@custom_op(
    "exact_logits",
    lambda rows, weight, *_: rows.new_empty(rows.shape[0], weight.shape[0], dtype=torch.float32),
)
def _logits_op(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    suppress: Tensor | None,
    seen: Tensor | None,
    penalty: float,
) -> Tensor:
    return exact_logits(
        Head(weight, bias, scale, softcap), hidden, Penalties(suppress, seen, penalty)
    ).contiguous()
