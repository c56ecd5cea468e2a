"""From a block's rows to draft tokens: the head, its best candidates, and the selector's walk."""

import torch
from torch import Tensor

from logitless.decode.stack.linear import linear
from logitless.decode.stack.packed import Matrix, pack_matrix
from logitless.dflash import choice_reference
from logitless.dflash.choice_reference import Candidates, Drafts
from logitless.dflash.choice_selftest import Variant, choice_path
from logitless.dflash.config import DrafterConfig
from logitless.dflash.drafter import Drafter
from logitless.dflash.target import Target


class Chooser:
    """Chooses tokens for a drafter that `Drafter.beside` has placed. Only a shape's first call syncs.

    Args:
        bits: Read an 8- or 4-bit copy of the head, made now.
        head_rows: Consider only the first so many tokens.
        count: Candidates for a drafter without a selector. More than one is of use only with noise.
        portable: Find the candidates and walk them in PyTorch.
    """

    def __init__(
        self,
        drafter: Drafter,
        target: Target,
        *,
        bits: int | None = None,
        head_rows: int | None = None,
        count: int = 1,
        portable: bool = False,
    ) -> None:
        config = self._config = drafter.config
        self.count = config.selector_top_k or min(count, config.vocab_size)
        if head_rows is not None and not self.count <= head_rows <= config.vocab_size:
            raise ValueError(f"a shortlist has {self.count} to {config.vocab_size} rows, not {head_rows}")
        weight = target.weight.detach()[:head_rows]
        self.matrix: Matrix = weight if bits is None else pack_matrix(weight, bits)
        self.dtype = weight.dtype if bits is None else drafter.dtype  # of what enters the head
        self._bias = bias = None if target.bias is None else target.bias.detach()[:head_rows]
        self._selector = drafter.candidate_selector
        sizes = len(weight), self.count, config.selector_rank
        variant = Variant(weight.device, drafter.dtype, *sizes, None if bias is None else bias.dtype)
        self._path = choice_reference if portable else choice_path(variant)

    @torch.no_grad()
    def products(self, rows: Tensor) -> Tensor:
        """The head's float32 products with `[rows, dim]`."""
        return linear(rows.to(self.dtype), self.matrix, torch.float32)

    @torch.no_grad()
    def candidates(self, rows: Tensor) -> Candidates:
        """`[batch, block size - 1, count]` from `[batch, block size, dim]`: an anchor predicts nothing."""
        products = self.products(rows[:, 1:].flatten(0, 1))
        best = self._path.best_candidates(products, self._bias, self.count)
        tokens, logits = (part.view(len(rows), -1, self.count) for part in best)
        return Candidates(tokens, shaped(logits, self._config))

    @torch.no_grad()
    def walk(
        self, rows: Tensor, anchors: Tensor, candidates: Candidates, noise: Tensor | None = None
    ) -> Drafts:
        """From left to right, take the candidate with the highest score plus float32 `noise`.

        With T times Gumbel noise, each draft is a draw from `softmax(scores / T)`.
        """
        tokens, logits = candidates
        if selector := self._selector:
            projected = linear(rows[:, 1:], selector.hidden_projection.matrix)
            return self._path.walk(selector, projected, anchors, candidates, noise)
        if noise is not None:
            tokens = tokens.gather(2, (logits + noise).argmax(2, keepdim=True))
        return Drafts(tokens[..., 0], logits)

    def __call__(self, rows: Tensor, anchors: Tensor) -> Tensor:
        """The greedy drafts, `[batch, block size - 1]`."""
        return self.walk(rows, anchors, self.candidates(rows)).tokens


def shaped(logits: Tensor, config: DrafterConfig) -> Tensor:
    """Apply the drafter's multiplier and cap, which keep the order. The cap does not hide an infinity."""
    if config.output_multiplier != 1:
        logits = logits * config.output_multiplier
    cap = config.final_logit_softcapping
    return logits.where(logits.isinf(), (logits / cap).tanh() * cap) if cap else logits
