"""What the drafter's commands take in common."""

import math
from typing import Any

import torch
from torch import Tensor

from logitless.cli.loading import load_config, load_model
from logitless.cli.options import at_least
from logitless.dflash.drafter import Drafter
from logitless.dflash.storage import Stored
from logitless.dflash.target import passages
from logitless.integrations.taps import TappedModel, position_limit, sizes_of

DRAFTER_HELP = "the drafter: a folder or a Hub name"
_PIECE = 2**16  # characters. A tokenizer takes a hundred times the memory of what it is given.


def add_count(parser: Any, flag: str, default: int, meaning: str, least: int = 1) -> None:
    parser.add_argument(
        flag, type=at_least(least), default=default, metavar="N", help=f"{meaning} (default: {default})"
    )


def check_positions(target: str, needed: int, options: str) -> None:
    if (limit := position_limit(load_config(target))) and needed > limit:
        raise ValueError(f"{options}: {needed} tokens are more than the {limit} positions of {target}")


def prompts_from(text: str, tokenizer: Any, count: int, length: int, seed: int) -> Tensor:
    """Passages of `length` tokens, opening as the tokenizer opens any prompt."""
    opening = [token for token in tokenizer("a")["input_ids"][:1] if token in tokenizer.all_special_ids]
    plain = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    # Of a long text, pieces spread evenly give more passages than are needed.
    spacing = max(_PIECE, len(text) // math.ceil(8 * count * length / _PIECE + 64))
    pieces = [tokenizer(text[at : at + _PIECE], **plain)["input_ids"] for at in range(0, len(text), spacing)]
    tokens = torch.cat([torch.tensor(piece, dtype=torch.int64) for piece in pieces])
    drawn = passages(tokens, count, length - len(opening), seed)
    return torch.cat([tokens.new_tensor(opening).expand(count, -1), drawn], 1)


def load_pair(
    target: str, stored: Stored, dtype: torch.dtype | str, device: torch.device
) -> tuple[TappedModel, Drafter]:
    """A mismatch of sizes is refused before either's weights are read."""
    config, source = stored.skeleton.config, stored.skeleton.source
    sizes_of(load_config(target)).check(config, source)
    model = TappedModel(load_model(target, dtype, device))
    model.target.check(config, source)
    return model, stored.load(device)
