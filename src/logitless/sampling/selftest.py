"""The gates in front of the sampling kernels."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from logitless.head import DTYPES, Head
from logitless.kernels.support import on_device, unsupported
from logitless.sampling import layout, portable, reference
from logitless.sampling.options import ARGMAX, CROWD, SEARCH, SOME_MASSES, STATS, Options, Sampled, crowded
from logitless.sampling.penalties import Penalties
from logitless.verify.rule import agreement, compare
from logitless.verify.selftest import Check, Results, first_use, rehearsed

MOST_ENTRIES = 2**21  # a row's table of tiles must fit one program
_VOCAB, _DIM = 2000, 320
_T = TypeVar("_T")


class Variant(NamedTuple):
    """What selects a build of the kernels."""

    device: torch.device
    dtype: torch.dtype
    needs: int = SOME_MASSES
    bits: int = 16
    rows: int = 8
    bias_dtype: torch.dtype | None = None
    capped: bool = False
    suppressing: bool = False
    penalizing: bool = False
    skewed: bool = False  # rows of logits that do not start at 16-byte boundaries


_TESTED_AS = (ARGMAX, SOME_MASSES, SOME_MASSES, SOME_MASSES, STATS)  # by what a call needs


def logits_obstacle(logits: Tensor, needs: int) -> str | None:
    device, (rows, vocab) = logits.device, logits.shape
    skewed = needs <= SEARCH and logits.stride(0) % 16 != 0
    variant = Variant(
        device, logits.dtype, _TESTED_AS[needs], 16, CROWD if crowded(rows, vocab) else 8, skewed=skewed
    )
    return _too_wide(vocab) or unsupported(device) or first_use(_from_logits, "sample", variant, device)


def head_obstacle(head: Head, bits: int, rows: int, penalties: Penalties, needs: int) -> str | None:
    device, dtype = head.weight.device, head.weight.dtype
    variant = Variant(
        *(device, dtype, _TESTED_AS[needs], bits, layout.block_for(rows)),
        None if head.bias is None else head.bias.dtype,
        *(head.softcap is not None, penalties.suppress is not None, penalties.seen is not None),
    )
    return (
        _too_wide(head.vocab)
        or unsupported(device, dtype)
        or first_use(_from_hidden, "packed head", variant, device)
    )


def packing_obstacle(weight: Tensor, bits: int) -> str | None:
    variant = Variant(weight.device, weight.dtype, bits=bits)
    return weight_obstacle(weight) or first_use(_packing, "packing", variant, weight.device)


def weight_obstacle(weight: Tensor) -> str | None:
    """Why this head can have no low-bit copy, before any self-test."""
    return _too_wide(len(weight)) or unsupported(weight.device, weight.dtype)


def checks(device: torch.device) -> Iterator[Check]:
    for dtype in DTYPES:
        for path in ("portable", "triton"):
            yield "sample", path, dtype, "stats", partial(_from_logits, path, Variant(device, dtype, STATS))
    for dtype in DTYPES[:2]:
        loaded = Variant(device, dtype, SOME_MASSES, 8, 64, dtype, True, True, True)
        yield (
            "PackedHead",
            "triton",
            dtype,
            "6 bits",
            partial(_from_hidden, "", Variant(device, dtype, bits=6)),
        )
        yield "PackedHead", "triton", dtype, "8 bits, bias, cap, penalties", partial(_from_hidden, "", loaded)


def _too_wide(vocab: int) -> str | None:
    return f"the kernels take at most {MOST_ENTRIES} entries" if vocab > MOST_ENTRIES else None


def problem(variant: Variant) -> tuple[Head, Tensor, Options]:
    """A peaked head, hidden states, and every kind of draw among the rows; on the CPU."""
    normal = partial(
        torch.randn, generator=torch.Generator("cpu").manual_seed(0), device="cpu", dtype=torch.float32
    )
    rows = variant.rows
    hidden, weight = (
        normal(rows, _DIM) + normal(_DIM),
        (normal(_VOCAB, _DIM) + normal(_DIM)) * (2 / _DIM**0.5),
    )
    bias = None if variant.bias_dtype is None else normal(_VOCAB).to(variant.bias_dtype)
    kinds = [
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (2, 9, 1, 0),
        (1.5, 12, 0.6, 0),
        (2, 0, 0.5, 0),
        (2, 0, 1, 0.2),
        (0.7, 0, 1, 0),
    ]
    temperature, top_k, top_p, min_p = torch.tensor(
        (kinds * rows)[:rows], dtype=torch.float32, device="cpu"
    ).T.contiguous()
    options = Options(temperature, top_k.long(), top_p, min_p, 2**40 + 5, 3)
    if variant.needs == ARGMAX:
        options = Options(0.0, 0, 1.0, 0.0, 0, 0)
    return (
        Head(weight.to(variant.dtype), bias, 0.9, 30.0 if variant.capped else None),
        hidden.to(variant.dtype),
        options,
    )


def moved(fields: _T, device: torch.device) -> _T:
    """A named tuple with its tensors on `device`."""
    return fields._make(x.to(device) if isinstance(x, Tensor) else x for x in fields)  # type: ignore[attr-defined]


def _without_whole_masses(options: Options, needs: int) -> tuple[Options, int]:
    if needs == ARGMAX:
        return options, needs
    return options._replace(top_p=options.top_p.where(options.top_k > 0, 1)), SEARCH


def _judged(result: Sampled, logits: Tensor, options: Options) -> Results:
    result = moved(result, logits.device)
    truth, stock = reference.draw(logits, options), reference.draw(logits, options, torch.bfloat16)
    results = {
        name: agreement(getattr(result, name), getattr(truth, name)) for name in ("tokens", "ok", "argmax")
    }
    for name in ("log_probs", "entropy") if result.entropy is not None else ():
        results[name] = compare(*(getattr(own, name) for own in (result, stock, truth)), limit=1e-5)
    return results


def _from_logits(path: str, variant: Variant) -> Results:
    head, hidden, options = problem(variant)
    logits = reference.logits(head, hidden, torch.float32).to(variant.dtype)
    needs = variant.needs
    if variant.skewed:
        logits, (options, needs) = logits[:, 1:].contiguous(), _without_whole_masses(options, needs)
    own, asked = logits.to(variant.device), moved(options, variant.device)
    if path == "portable":
        return _judged(portable.draw(own, asked, variant.needs == STATS), logits, options)
    from logitless.sampling import draw_kernels

    draw = partial(draw_kernels.draw, asked, own, needs)
    return _judged(rehearsed(draw, variant.device), logits, options)


def packed_copy(head: Head, hidden: Tensor, bits: int) -> layout.Codes:
    from logitless.sampling.packed.codes import code_head

    packed = layout.allocate(head.weight, bits)
    packed.frame.copy_(layout.frame_for(head.weight, hidden))
    code_head(head.weight, packed)
    return packed


def _packing(_: str, variant: Variant) -> Results:
    """The codes stand for the head. What the bounds are worth shows in the draws' own test."""
    head, hidden = problem(variant)[:2]
    with on_device(variant.device):
        packed = packed_copy(moved(head, variant.device), hidden.to(variant.device), variant.bits)
    restored = layout.restored(moved(packed, hidden.device))[:_VOCAB]
    return {"codes": compare(restored, head.weight, head.weight, limit=2.5 / 2**variant.bits)}


def _from_hidden(_: str, variant: Variant) -> Results:
    from logitless.sampling.packed import engine

    head, hidden, options = problem(variant)
    ids = torch.arange(_VOCAB, device="cpu") + torch.arange(variant.rows, device="cpu")[:, None]
    penalties = Penalties(
        ids[0] % 5 == 0 if variant.suppressing else None, ids % 3 == 0 if variant.penalizing else None, 1.3
    )
    own, device = moved(head, variant.device), variant.device
    rows, own_penalties, needs = hidden.to(device), moved(penalties, device), variant.needs
    if variant.bits < 16:  # or the whole head would run, and so hide a wrong bound
        options, needs = _without_whole_masses(options, needs)

    def run() -> tuple[Tensor, Sampled]:
        logits, asked = engine.logits_of(own, rows, own_penalties), moved(options, device)
        if variant.bits == 16:
            return logits, engine.draw_whole(asked, own, rows, own_penalties, needs)
        packed = packed_copy(own, rows, variant.bits)
        return logits, engine.draw_screened(asked, own, packed, rows, own_penalties, needs, _VOCAB)

    logits, result = rehearsed(run, device)
    logits, truth = logits.cpu(), penalties.apply(reference.logits(head, hidden))
    finite = [x.nan_to_num(neginf=-9.0) for x in (logits, truth, truth)]
    return {"logits": compare(*finite, limit=1e-5)} | _judged(result, logits, options)
