"""The gate in front of the kernels that accept, renoise and stop."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from logitless.kernels.support import unsupported
from logitless.sampling import canvas_reference
from logitless.sampling.options import Options
from logitless.verify.rule import agreement
from logitless.verify.selftest import Check, Results, first_use, rehearsed

_PATH = "canvas"


def canvas_path(rows: Tensor) -> ModuleType:
    """The module that serves. torch.compile fuses the PyTorch one by itself."""
    if torch.compiler.is_compiling() or rows.numel() == 0 or unsupported(rows.device):
        return canvas_reference
    if first_use(self_test, _PATH, rows.device, rows.device):
        return canvas_reference
    from logitless.sampling import canvas_kernels

    return canvas_kernels


def self_test(_: str, device: torch.device) -> Results:
    from logitless.sampling import canvas_kernels

    whole = partial(torch.randint, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    tokens = whole(1000, (4, 300))
    entropy = whole(32, tokens.shape).float() / 4096  # with ties, and sums that are exact in any order
    entropy[1] *= 2
    entropy[2, 7] = torch.nan
    history = tokens.repeat(2, 1, 1)
    history[0, 3, -1] += 1
    options = Options(1.0, 0, 1.0, 0.0, 2**40 + 5, 3)

    def outcome(path: ModuleType, place: torch.device) -> dict[str, Tensor]:
        ids, entropies, past = (x.to(place, copy=True) for x in (tokens, entropy, history))
        accepted = path.accept(entropies, 0.125)
        return {
            "acceptance": accepted,
            "renoised canvas": path.renoise(ids.view(-1), accepted.view(-1), 1000, options),
            "stop": path.should_stop(ids, entropies, past, 0.005),
            "history": past,
        }

    ours = rehearsed(partial(outcome, canvas_kernels, device), device)
    truth = outcome(canvas_reference, tokens.device)
    return {name: agreement(ours[name].cpu(), true) for name, true in truth.items()}


def checks(device: torch.device) -> Iterator[Check]:
    yield "canvas", "triton", torch.float32, "accept, renoise, stop", partial(self_test, _PATH, device)
