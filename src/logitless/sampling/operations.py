"""Chooses between the Triton and portable paths. While torch.compile traces, each is one custom op."""

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.support import on_device
from logitless.sampling import portable
from logitless.sampling.layout import Codes
from logitless.sampling.options import Options, Sampled
from logitless.sampling.penalties import Penalties
from logitless.sampling.selftest import head_obstacle, logits_obstacle


def draw_from_logits(logits: Tensor, options: Options, stats: bool) -> Sampled:
    if torch.compiler.is_compiling():
        return Sampled(*_draw_op(logits, list(options.by_row(len(logits), logits.device)), stats))
    if len(logits) == 0 or logits_obstacle(logits, stats):
        return portable.draw(logits, options, stats)
    from logitless.sampling import draw_kernels

    with on_device(logits.device):
        return draw_kernels.draw(logits, options, stats)


def exact_logits(head: Head, bits: int, hidden: Tensor, penalties: Penalties) -> Tensor:
    if torch.compiler.is_compiling():
        return _logits_op(hidden, *head[:4], *penalties, bits)
    if len(hidden) == 0 or head_obstacle(head, bits, len(hidden), penalties, False):
        return penalties.apply(portable.logits(head, hidden))
    from logitless.sampling.packed import engine

    with on_device(hidden.device):
        return engine.logits_of(contiguous(head), hidden, penalties)


def draw_from_hidden(
    head: Head, packed: Codes | None, hidden: Tensor, penalties: Penalties, options: Options, stats: bool
) -> Sampled:
    if torch.compiler.is_compiling():
        by_row = list(options.by_row(len(hidden), hidden.device))
        return Sampled(*_draw_hidden_op(hidden, *head[:4], *penalties, list(packed or ()), by_row, stats))
    bits = 16 if packed is None else packed.bits
    if len(hidden) == 0 or head_obstacle(head, bits, len(hidden), penalties, stats):
        return draw_from_logits(exact_logits(head, bits, hidden, penalties), options, stats)
    from logitless.sampling.packed import engine

    with on_device(hidden.device):
        return engine.draw(contiguous(head), packed, hidden, penalties, options, stats)


def contiguous(head: Head) -> Head:
    return Head(head.weight.contiguous(), None if head.bias is None else head.bias.contiguous(), *head[2:])


@torch.library.custom_op("logitless::draw", mutates_args=())
def _draw_op(logits: Tensor, options: list[Tensor], stats: bool) -> list[Tensor]:
    return _present(draw_from_logits(logits, contiguous_options(options), stats))


@torch.library.custom_op("logitless::draw_from_hidden", mutates_args=())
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
    options: list[Tensor],
    stats: bool,
) -> list[Tensor]:
    head, penalties = Head(weight, bias, scale, softcap), Penalties(suppress, seen, penalty)
    codes = Codes(*packed) if packed else None
    return _present(draw_from_hidden(head, codes, hidden, penalties, contiguous_options(options), stats))


@torch.library.custom_op("logitless::exact_logits", mutates_args=())
def _logits_op(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    suppress: Tensor | None,
    seen: Tensor | None,
    penalty: float,
    bits: int,
) -> Tensor:
    return exact_logits(
        Head(weight, bias, scale, softcap), bits, hidden, Penalties(suppress, seen, penalty)
    ).contiguous()


def contiguous_options(options: list[Tensor]) -> Options:
    return Options._make(x.contiguous() for x in options)


def _present(result: Sampled) -> list[Tensor]:
    return [x for x in result if x is not None]


_draw_op.register_fake(lambda rows, *rest: _present(Sampled.unwritten(rows, rest[-1])))
_draw_hidden_op.register_fake(lambda rows, *rest: _present(Sampled.unwritten(rows, rest[-1])))
_logits_op.register_fake(
    lambda rows, weight, *_: rows.new_empty(rows.shape[0], weight.shape[0], dtype=torch.float32)
)
