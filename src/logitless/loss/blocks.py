"""What the dense engine asks of one block of logits, and the products that take it to the inputs."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from logitless.head import Head, aligned_spans, product32
from logitless.loss.job import Asked, Tokens, Upstream

# The inputs with a row for each token, and the matrix of the head that each one multiplies.
TOKEN_INPUTS = {"hidden": "weight", "features": "up"}
ENTRY_INPUTS = ("weight", "up", "bias")


class LogitGradient(NamedTuple):
    """The gradient with respect to a block of the head's products: `factors * block`."""

    block: Tensor
    factors: Tensor | None = None  # [tokens, 1]
    scaled_hidden: Tensor | None = None  # `factors * hidden`

    def of_tokens(self, name: str, head: Head) -> Tensor:
        """One of `TOKEN_INPUTS`' gradients, for a block that spans the vocabulary."""
        if self.factors is None and not self._spans():
            return self.block @ getattr(head, TOKEN_INPUTS[name])
        total = self.add_for_tokens(name, head, None)
        out = torch.empty_like(total, dtype=self.block.dtype)
        return out.copy_(total) if self.factors is None else torch.mul(total, self.factors, out=out)

    def add_for_tokens(self, name: str, head: Head, total: Tensor | None) -> Tensor:
        """Add this block's share, without its `factors`, to a float32 sum."""
        matrix, spans = getattr(head, TOKEN_INPUTS[name]), self._spans()
        if not spans:
            return product32(self.block, matrix, total)
        body, rest = ((self.block[:, span], matrix[span]) for span in spans)
        return product32(*rest, product32(*body, total))

    def of_entries(self, name: str, tokens: Tokens) -> Tensor:
        """One of `ENTRY_INPUTS`' gradients, as `[entries, width]`, for a block of all the tokens."""
        if name == "bias":
            return self.add_for_entries(name, tokens, None)
        block, rows, spans = self.block.T, self._rows(name, tokens), self._spans()
        if not spans:
            return torch.mm(block, rows)
        out = rows.new_empty(block.shape[0], rows.shape[1])
        for span in spans:
            torch.mm(block[span], rows, out=out[span])
        return out

    def add_for_entries(self, name: str, tokens: Tokens, total: Tensor | None) -> Tensor:
        """Add this block's share to a float32 sum."""
        block, rows, spans = self.block.T, self._rows(name, tokens), self._spans()
        if not spans:
            return product32(block, rows, total)
        if total is None:
            total = rows.new_zeros(block.shape[0], rows.shape[1], dtype=torch.float32)
        for span in spans:
            product32(block[span], rows, total[span])
        return total

    def _spans(self) -> tuple[slice, ...]:
        """Parts to multiply in turn, or none for the whole."""
        spans = aligned_spans(self.block.shape[1])
        return () if len(spans) == 1 or self.block.stride(0) % 8 else spans

    def _rows(self, name: str, tokens: Tokens) -> Tensor:
        if name == "weight":
            return tokens.hidden if self.scaled_hidden is None else self.scaled_hidden
        rows = tokens.features if name == "up" else self.block.new_ones(len(self.block), 1)
        assert rows is not None
        return rows if self.factors is None else (rows * self.factors).to(rows.dtype)


Finish = Callable[[Head, Tokens, Asked, Tensor, Upstream], LogitGradient]


class Blocks(Protocol):
    """The work on one block, in PyTorch or in Triton, against labels or against a teacher."""

    @property
    def NAME(self) -> str: ...

    def logit_bytes(self, head: Head) -> int:
        """Working memory for each logit of a block that is differentiated."""

    def statistics_bytes(self, head: Head) -> int:
        """Working memory for each token in `statistics`."""

    def chunk_tokens(self, head: Head) -> int:
        """Tokens a block beyond which nothing gets faster."""

    def statistics(self, head: Head, tokens: Tokens, asked: Asked) -> Tensor: ...

    def statistics_for_backward(self, head: Head, tokens: Tokens, asked: Asked) -> tuple[Tensor, Finish]:
        """The same statistics, and a function that makes the gradient from the same logits, once."""

    def logit_gradient(
        self, first: int, head: Head, tokens: Tokens, asked: Asked, stats: Tensor, upstream: Upstream
    ) -> LogitGradient:
        """The gradient for a slice of the head that starts at entry `first`. It has no `factors`."""

    def rescale(self, source: Tensor, ratio: Tensor, target: Tensor) -> None:
        """`target = source * ratio`, rounded once. They may be the same tensor."""
