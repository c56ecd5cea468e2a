"""The gate in front of the denoising kernels."""

from collections.abc import Iterator
from functools import partial

import torch

from logitless.head import DTYPES, Head
from logitless.sampling.denoising import portable
from logitless.sampling.denoising.result import CANVAS, Denoised
from logitless.sampling.options import STATS
from logitless.sampling.selftest import Variant, moved, packed_copy, problem, weight_obstacle
from logitless.verify.rule import agreement, compare
from logitless.verify.selftest import Check, Results, first_use, rehearsed

_ROWS = 136


def obstacle(head: Head, bits: int, rows: int) -> str | None:
    weight, bias_dtype = head.weight, None if head.bias is None else head.bias.dtype
    tested = CANVAS + 8 if bits == 16 and rows > CANVAS else _ROWS
    variant = Variant(weight.device, weight.dtype, STATS, bits, tested, bias_dtype, head.softcap is not None)
    return weight_obstacle(weight) or first_use(_self_test, "denoising", variant, weight.device)


def checks(device: torch.device) -> Iterator[Check]:
    for dtype in DTYPES[:2]:
        for path, bits in (("dense", 16), ("screened", 8)):
            yield (
                "denoise",
                path,
                dtype,
                "cap",
                partial(_self_test, "", Variant(device, dtype, STATS, bits, _ROWS, capped=True)),
            )


def _self_test(_: str, variant: Variant) -> Results:
    from logitless.sampling.denoising import engine

    (head, hidden, options), device = problem(variant), variant.device
    options = options._replace(temperature=options.temperature / 2, top_k=0, top_p=1.0, min_p=0.0)
    own, rows = moved(head, device), hidden.to(device)

    def run() -> Denoised:
        packed = None if variant.bits == 16 else packed_copy(own, rows, variant.bits)
        return engine.denoise(own, packed, rows, moved(options, device))

    result = moved(rehearsed(run, device), hidden.device)
    truth, stock = (
        portable.defined(head, hidden, options, dtype) for dtype in (torch.float64, variant.dtype)
    )
    return {
        name: agreement(ours, true) if ours.dtype == torch.int64 else compare(ours, rounded, true)
        for name, ours, rounded, true in zip(Denoised._fields, result, stock, truth, strict=True)
    }
