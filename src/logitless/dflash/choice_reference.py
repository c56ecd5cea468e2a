"""The best candidates and the selector's walk in PyTorch: their definition, and their portable path."""

from typing import NamedTuple

import torch
from torch import Tensor

from logitless.dflash.layers import Selector
from logitless.sampling.portable import leaders, tiled


class Candidates(NamedTuple):
    """Each row's best tokens, by falling logit and then rising id. The first are the plain drafts."""

    tokens: Tensor  # int64 [..., count]; in range even if the row is not finite
    logits: Tensor  # float32; a row that is not finite gives a first logit that is not


class Drafts(NamedTuple):
    tokens: Tensor  # int64 [batch, block size - 1]
    scores: Tensor  # float32 [batch, block size - 1, count]: the candidates' along the path taken


def best_candidates(products: Tensor, bias: Tensor | None, count: int) -> Candidates:
    """From the head's `[rows, vocab]` products. NaN counts as infinity."""
    logits = products.float() + (0.0 if bias is None else bias)  # adding zero makes -0 tie with 0
    tiles = tiled(logits.nan_to_num_(torch.inf, torch.inf, -torch.inf))
    best, tokens = leaders(tiles, tiles.amax(2), count)
    return Candidates(tokens, best)


def walk(
    selector: Selector, projected: Tensor, anchors: Tensor, candidates: Candidates, noise: Tensor | None
) -> Drafts:
    (tokens, logits), path, scores = candidates, [anchors], []
    for row in range(tokens.shape[1]):
        scores.append(logits[:, row] + selector(projected[:, row], path[-1], tokens[:, row]))
        best = (scores[-1] if noise is None else scores[-1] + noise[:, row]).argmax(1, keepdim=True)
        path.append(tokens[:, row].gather(1, best)[:, 0])
    return Drafts(torch.stack(path[1:], 1), torch.stack(scores, 1))
