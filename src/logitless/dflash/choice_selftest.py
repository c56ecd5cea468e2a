"""The gate in front of the kernels that choose draft tokens."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.dflash import choice_reference
from logitless.dflash.layers import Selector
from logitless.kernels.support import unsupported
from logitless.verify.rule import compare
from logitless.verify.selftest import Check, Results, first_use, rehearsed

_PATH = "draft choice"
_MOST_CANDIDATES, _LARGEST_RANK, _LARGEST_VOCAB = 64, 512, 2**20  # what one program holds


class Variant(NamedTuple):
    """The real sizes, so that the test compiles the builds that will serve."""

    device: torch.device
    dtype: torch.dtype
    vocab: int
    candidates: int
    rank: int | None
    bias_dtype: torch.dtype | None = None


def choice_path(variant: Variant) -> ModuleType:
    """The module whose `best_candidates` and `walk` serve."""
    large = variant.candidates > _MOST_CANDIDATES or variant.vocab > _LARGEST_VOCAB
    if large or (variant.rank or 0) > _LARGEST_RANK or unsupported(variant.device, variant.dtype):
        return choice_reference
    if first_use(self_test, _PATH, variant, variant.device):
        return choice_reference
    from logitless.dflash import choice_kernels

    return choice_kernels


def self_test(_: str, variant: Variant) -> Results:
    from logitless.dflash import choice_kernels

    device, dtype, vocab, count, rank, bias_dtype = variant
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device)
    products = normal(6, vocab).bfloat16().float()  # rounded, so that some tie
    products[0, -1] = 9
    bias = normal(vocab, dtype=bias_dtype) if bias_dtype else None
    if rank:
        with torch.device("meta"):
            selector = Selector(1, 1, rank)
        selector.predecessor_codebook, selector.successor_codebook = (
            torch.nn.Parameter(normal(vocab, rank, dtype=dtype), False) for _ in range(2)
        )
        projected, noise = normal(2, 3, rank, dtype=dtype) / rank**0.5, normal(2, 3, count)

    def outcome(path: ModuleType) -> dict[str, Tensor]:
        best = path.best_candidates(products, bias, count)
        found = {"candidates": best.tokens, "candidates' logits": best.logits}
        if rank:
            blocks = choice_reference.Candidates(*(part.view(2, 3, count) for part in best))
            anchors = torch.tensor([vocab - 1, 0], device=device)
            for name, added in (("greedy", None), ("sampled", noise)):
                walked = path.walk(selector, projected, anchors, blocks, added)
                found |= {f"{name} drafts": walked.tokens, f"{name} scores": walked.scores}
        return found

    ours, truth = rehearsed(partial(outcome, choice_kernels), device), outcome(choice_reference)
    return {
        name: compare(ours[name].double(), true, true, limit=1e-5 if true.is_floating_point() else 1e-12)
        for name, true in truth.items()
    }


def checks(device: torch.device) -> Iterator[Check]:
    for options, count, rank in (("-", 1, None), ("selector", 16, 256)):
        variant = Variant(device, torch.bfloat16, 50257, count, rank)
        yield "dflash.Chooser", "triton", variant.dtype, options, partial(self_test, _PATH, variant)
