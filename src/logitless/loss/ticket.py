"""Carrying an engine's state from forward to backward on one saved tensor.

The state's form depends on the data, which a compiled graph cannot express. Riding on a tensor's storage,
it passes through graphs untouched and is freed with the saved tensors, also by activation checkpointing.
It is only a shortcut: a ticket that was copied or already redeemed is blank, and forward runs again.
"""

import torch
from torch import Tensor

from logitless.loss.request import PullBack


def blank(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device)


def issue(backward: PullBack | None, device: torch.device) -> Tensor:
    ticket = blank(device)
    vars(ticket.untyped_storage())["logitless_backward"] = backward
    return ticket


def redeem(ticket: Tensor) -> PullBack | None:
    return vars(ticket.untyped_storage()).pop("logitless_backward", None)
