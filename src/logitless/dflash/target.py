"""What a drafter borrows from the model that it drafts for."""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.dflash.config import DrafterConfig

_FINGERPRINT_ROWS = 64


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
        pairs = {
            "depth": (config.num_target_layers, self.depth),
            "width": (config.hidden_size, self.weight.shape[1]),
            "embedding width": (config.hidden_size, self.embedding.shape[1]),
            "vocabulary": (config.vocab_size, len(self.weight)),
        }
        if self.embedding.shape[1] == self.weight.shape[1]:
            del pairs["embedding width"]
        if differing := [f"{name} {a}, not {b}" for name, (a, b) in pairs.items() if a != b]:
            raise ValueError(f"{source} is for another target, with {'; '.join(differing)}")
        if config.mask_token_id >= len(self.embedding):
            raise ValueError(f"{source} has mask token {config.mask_token_id}, which the target cannot embed")
        if config.target_fingerprint and config.target_fingerprint != (actual := self.fingerprint()):
            raise ValueError(
                f"{source} is for another target, with fingerprint {config.target_fingerprint}, not "
                f"{actual}. To draft for a fine-tuned copy, delete target_fingerprint from the unpacked "
                "drafter's config.json, and pack it again"
            )
