"""From a block's rows to draft tokens: the head, its best candidates, and the selector's walk."""

from typing import NamedTuple

import torch
from torch import Tensor

from logitless.decode.stack.packed import Matrix, pack_matrix
from logitless.dflash.drafter import Drafter
from logitless.dflash.layers import Selector
from logitless.dflash.target import Target
from logitless.head import product32


class Candidates(NamedTuple):
    """Each row's best tokens, by falling logit and then rising id. The first are the plain drafts."""

    tokens: Tensor  # int64 [batch, block size - 1, count]; in range even if the row is not finite
    logits: Tensor  # float32; a row that is not finite gives a first logit that is not


class Drafts(NamedTuple):
    tokens: Tensor  # int64 [batch, block size - 1]
    scores: Tensor  # float32 [batch, block size - 1, count]: the candidates' along the path taken


class Chooser:
    """Chooses tokens without syncing, for a drafter that `Drafter.beside` has placed.

    Args:
        bits: Read an 8- or 4-bit copy of the head, made now.
        head_rows: Consider only the first so many tokens.
        count: Candidates for a drafter without a selector. More than one is of use only with noise.
    """

    def __init__(
        self,
        drafter: Drafter,
        target: Target,
        *,
        bits: int | None = None,
        head_rows: int | None = None,
        count: int = 1,
    ) -> None:
        config = drafter.config
        self.count = config.selector_top_k or min(count, config.vocab_size)
        if head_rows is not None and not self.count <= head_rows <= config.vocab_size:
            raise ValueError(f"a shortlist has {self.count} to {config.vocab_size} rows, not {head_rows}")
        weight = target.weight.detach()[:head_rows]
        self.matrix: Matrix = weight if bits is None else pack_matrix(weight, bits)
        self._bias = None if target.bias is None else target.bias.detach()[:head_rows]
        self._dtype = weight.dtype if bits is None else drafter.dtype
        self._scale, self._softcap = config.output_multiplier, config.final_logit_softcapping
        self._selector = drafter.candidate_selector

    @torch.no_grad()
    def candidates(self, rows: Tensor) -> Candidates:
        """From `[batch, block size, dim]` rows. The anchor's row predicts nothing."""
        guessing = rows[:, 1:].flatten(0, 1).to(self._dtype)
        matrix = self.matrix if isinstance(self.matrix, Tensor) else self.matrix.dense(self._dtype)
        logits = product32(guessing, matrix.T)
        best = best_candidates(logits, self._bias, self._scale, self._softcap, self.count)
        return Candidates(*(part.unflatten(0, (len(rows), -1)) for part in best))

    @torch.no_grad()
    def walk(
        self, rows: Tensor, anchors: Tensor, candidates: Candidates, noise: Tensor | None = None
    ) -> Drafts:
        """From left to right, take the candidate with the highest score plus float32 `noise`.

        With T times Gumbel noise, each draft is a draw from `softmax(scores / T)`.
        """
        return walk(self._selector, rows, anchors, candidates, noise)

    def __call__(self, rows: Tensor, anchors: Tensor) -> Tensor:
        """The greedy drafts, `[batch, block size - 1]`."""
        return self.walk(rows, anchors, self.candidates(rows)).tokens


def best_candidates(
    products: Tensor, bias: Tensor | None, scale: float, softcap: float | None, count: int
) -> Candidates:
    """From the head's float32 `[rows, vocab]` products. NaN counts as infinity."""
    logits = products if bias is None else products + bias
    logits = logits.nan_to_num(torch.inf, torch.inf, -torch.inf) + 0.0  # so that -0 ties with 0
    # Integers that order as the floats do, with room for the id to break ties.
    bits = logits.view(torch.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long() * 2**32 - torch.arange(bits.shape[1], device=bits.device)
    tokens = keys.topk(count).indices
    best = logits.gather(1, tokens) * scale
    return Candidates(
        tokens, best.where(best.isinf(), (best / softcap).tanh() * softcap) if softcap else best
    )


def walk(
    selector: Selector | None, rows: Tensor, anchors: Tensor, candidates: Candidates, noise: Tensor | None
) -> Drafts:
    tokens, logits = candidates
    if selector is None:
        if noise is None:
            return Drafts(tokens[..., 0], logits)
        return Drafts(tokens.gather(2, (logits + noise).argmax(2, keepdim=True))[..., 0], logits)
    projected, path, scores = selector.hidden_projection(rows[:, 1:]), [anchors], []
    for row in range(tokens.shape[1]):
        scores.append(logits[:, row] + selector(projected[:, row], path[-1], tokens[:, row]))
        best = (scores[-1] if noise is None else scores[-1] + noise[:, row]).argmax(1, keepdim=True)
        path.append(tokens[:, row].gather(1, best)[:, 0])
    return Drafts(torch.stack(path[1:], 1), torch.stack(scores, 1))
