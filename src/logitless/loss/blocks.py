"""What the dense engine asks of one block of logits, and the products that take it to the inputs."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from logitless.head import Head, product32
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
        matrix = getattr(head, TOKEN_INPUTS[name])
        if self.factors is None:
            return self.block @ matrix
        total = product32(self.block, matrix)
        return torch.mul(total, self.factors, out=torch.empty_like(total, dtype=matrix.dtype))

    def operands(self, name: str, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The two matrices whose product is one of `ENTRY_INPUTS`' gradients, as `[entries, width]`."""
        if name == "weight":
            return self.block.T, tokens.hidden if self.scaled_hidden is None else self.scaled_hidden
        rows = tokens.features if name == "up" else self.block.new_ones(len(self.block), 1)
        assert rows is not None
        return self.block.T, rows if self.factors is None else (rows * self.factors).to(rows.dtype)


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
