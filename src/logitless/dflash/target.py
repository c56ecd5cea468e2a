"""What a drafter borrows from the model that it drafts for."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from logitless.dflash.config import DrafterConfig

_FINGERPRINT_ROWS = 64


class Sizes(NamedTuple):
    depth: int
    width: int
    vocabulary: int

    def check(self, config: DrafterConfig, source: str) -> None:
        wanted = config.num_target_layers, config.hidden_size, config.vocab_size
        triples = zip(self._fields, wanted, self, strict=True)
        if differing := [f"{name} {a}, not {b}" for name, a, b in triples if a != b]:
            raise ValueError(f"{source} is for another target, with {'; '.join(differing)}")


class Target(NamedTuple):
    embedding: Tensor  # [vocab, dim]: the raw table, without any scale that its module applies
    weight: Tensor  # [vocab, dim]: the head
    bias: Tensor | None
    depth: int

    @property
    def drafting_dtype(self) -> torch.dtype:
        """Never float16, which a drafter's activations overflow."""
        return torch.float32 if self.weight.dtype == torch.float32 else torch.bfloat16

    def fingerprint(self) -> str:
        """A hash of the signs in some rows of both tables. Signs are the same in every dtype."""
        step = max(1, len(self.weight) // _FINGERPRINT_ROWS)
        signs = torch.cat([table[::step].signbit().flatten() for table in (self.embedding, self.weight)])
        return hashlib.sha256(bytes(signs.tolist())).hexdigest()[:16]

    def check(self, config: DrafterConfig, source: str) -> None:
        """Refuse a drafter that was made for another model."""
        vocab, dim = self.weight.shape
        Sizes(self.depth, dim, vocab).check(config, source)
        if self.embedding.shape[1] != dim:
            raise ValueError(f"{source} cannot serve a target whose embedding and head differ in width")
        if config.mask_token_id >= len(self.embedding):
            raise ValueError(f"{source} has mask token {config.mask_token_id}, which the target cannot embed")
        if config.target_fingerprint and config.target_fingerprint != (actual := self.fingerprint()):
            raise ValueError(
                f"{source} is for another target, with fingerprint {config.target_fingerprint}, not "
                f"{actual}. To draft for a fine-tuned copy, delete target_fingerprint from the unpacked "
                "drafter's config.json, and pack it again"
            )


class Texts(NamedTuple):
    tokens: Tensor  # int64 [count, longest]; what follows a text's end is any valid id
    lengths: Tensor


class Model(Protocol):
    """A target that can be run, as training and kits need it."""

    target: Target

    def taps(self, tokens: Tensor, layers: Sequence[int]) -> Tensor:
        """`[batch, rows, layers * dim]`: the residual stream leaving each of `layers`."""

    def greedy_tokens(self, tokens: Tensor) -> Tensor:
        """`[batch, rows]`: the likeliest token to follow each."""

    def continued(self, prompts: Tensor, count: int, temperature: float) -> Texts:
        """Each prompt with up to `count` more tokens, ending after a stop token."""


def passages(tokens: Tensor, count: int, length: int, seed: int) -> Tensor:
    """Runs of a text's tokens from random places. None repeats until all have been drawn."""
    if len(tokens) < length:
        raise ValueError(f"the text has {len(tokens)} tokens, and a prompt takes {length}")
    runs = tokens.unfold(0, length, 1)
    order = torch.randperm(len(runs), generator=torch.Generator().manual_seed(seed))
    return runs[order[torch.arange(count) % len(runs)]]
