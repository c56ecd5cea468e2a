"""The gate in front of a round's own kernels."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from logitless.decode.engine import STATUS, STOPPED
from logitless.dflash import speculation_reference
from logitless.kernels.support import unsupported
from logitless.verify.rule import compare
from logitless.verify.selftest import Check, Results, first_use, rehearsed

_PATH = "speculation"
_BATCH, _ROWS, _VOCAB = 48, 6, 1000


def round_path(device: torch.device) -> ModuleType:
    """The module whose `draft_noise` and `accept` serve."""
    if unsupported(device) or first_use(self_test, _PATH, device, device):
        return speculation_reference
    from logitless.dflash import speculation_kernels

    return speculation_kernels


def self_test(_: str, device: torch.device) -> Results:
    from logitless.dflash import speculation_kernels

    generator = torch.Generator("cpu").manual_seed(0)

    def below(limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=generator, device="cpu").to(device)

    # Rare events of every kind, so that sequences end their blocks for each reason.
    state, drawn = below(_VOCAB, 3, _BATCH), below(_VOCAB, _BATCH, _ROWS)
    state[STATUS] = (below(8, _BATCH) == 0) * STOPPED
    read = drawn.roll(1, 1) + (below(8, _BATCH, _ROWS) == 0)
    ok, status_after = below(16, _BATCH, _ROWS) > 0, (below(12, _VOCAB) == 0) * STOPPED
    ends, seeds = state[0] + 1 + below(3 * _ROWS, _BATCH), below(2**62, _BATCH) * -2
    candidates = below(2**18, _BATCH, _ROWS - 1, 3)
    logits = (below(6, *candidates.shape) / below(6, *candidates.shape)).float()

    def outcome(path: ModuleType) -> dict[str, Tensor]:
        after, stepped, first = state.clone(), state.clone(), (x[:, :1] for x in (read, drawn, ok))
        return {
            "draft noise": path.draft_noise(candidates, seeds, state[0], 0.7).flatten(1),
            "round": path.accept(after, read, drawn, ok, logits, status_after, ends),
            "state after a round": after,
            "step": path.accept(stepped, *first, None, status_after, ends),
            "state after a step": stepped,
        }

    ours, truth = rehearsed(partial(outcome, speculation_kernels), device), outcome(speculation_reference)
    return {
        name: compare(ours[name].double(), true, true, limit=1e-4 if true.is_floating_point() else 1e-12)
        for name, true in truth.items()
    }


def checks(device: torch.device) -> Iterator[Check]:
    yield "speculation", "triton", torch.float32, "-", partial(self_test, _PATH, device)
