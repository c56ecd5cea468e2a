"""What a drafter is trained on: blocks at random anchors in its target's own text."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.dflash.choice import shaped
from logitless.dflash.choice_reference import Candidates
from logitless.dflash.choice_selftest import Variant, choice_path
from logitless.dflash.drafter import Drafter
from logitless.dflash.layers import Selector
from logitless.dflash.target import Target, Texts
from logitless.head import product32
from logitless.loss import linear_log_probs

_IGNORED = -100
_LOGITS_AT_ONCE = 2**26
_ALIGNMENT = 16  # with an odd vocabulary, cuBLAS takes a kernel that is several times slower


class Outcome(NamedTuple):
    loss: Tensor
    kept: Tensor  # the mean number of leading plain drafts that are right


def draw_anchors(texts: Texts, prompt_tokens: int, count: int, generator: torch.Generator) -> Tensor:
    """Distinct positions, first from those whose token and the next are the target's own."""
    positions = torch.arange(prompt_tokens, texts.tokens.shape[1] - 1, device=texts.tokens.device)
    draws = torch.rand(len(texts.tokens), len(positions), generator=generator, device=positions.device)
    draws += positions >= texts.lengths[:, None] - 1
    return positions[draws.topk(min(count, len(positions)), largest=False).indices]


def block_loss(drafter: Drafter, target: Target, texts: Texts, taps: Tensor, starts: Tensor) -> Outcome:
    """Cross-entropy of the blocks at `[batch, blocks]` positions, plus the selector's if there is one."""
    config, (batch, length) = drafter.config, texts.tokens.shape
    offsets = torch.arange(config.block_size, device=starts.device)
    positions = starts[..., None] + offsets
    tokens = texts.tokens.gather(1, positions.clamp(max=length - 1).flatten(1)).view(positions.shape)
    inside = positions[..., 1:] < texts.lengths[:, None, None]
    labels = tokens[..., 1:].where(inside, _IGNORED)
    # A wrong draft wastes all after it. The decay passes near the paper's: 4, 5, 7 for blocks of 8, 10, 16.
    weights = inside * torch.exp(-offsets[:-1] / (1 + 0.375 * config.block_size))

    context = drafter.keys_and_values(taps, torch.arange(length, device=starts.device).expand(batch, -1))
    rows = drafter(context, target.embedding, tokens[..., 0], starts)[:, :, 1:].to(target.weight.dtype)
    scale, cap = config.output_multiplier, config.final_logit_softcapping
    read = linear_log_probs(rows, target.weight, labels, bias=target.bias, logit_scale=scale, softcap=cap)
    loss = _mean(-read.log_probs, weights)
    if selector := drafter.candidate_selector:
        losses, listed = _selector_losses(drafter, selector, target, rows, tokens[..., :-1], labels)
        loss = loss + _mean(losses, weights * listed)
    return Outcome(loss, _mean((read.argmax == labels).cumprod(2).sum(2), inside[..., 0]))


def _selector_losses(
    drafter: Drafter, selector: Selector, target: Target, rows: Tensor, previous: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Cross-entropy among each row's candidates given the true token before, and whether its label is one."""
    candidates, exact = _candidates(rows.detach(), target, drafter.config.selector_top_k or 1)
    # The values are the unrounded ones, and the gradient is this product's.
    rounded = (F.embedding(candidates, target.weight) @ rows[..., None])[..., 0]
    scores = shaped(exact + (rounded - rounded.detach()), drafter.config)
    scores = scores + selector(selector.hidden_projection(rows), previous, candidates)
    right = candidates == labels[..., None]
    return -scores.log_softmax(3).where(right, 0).sum(3), right.any(3)


def _candidates(rows: Tensor, target: Target, count: int) -> Candidates:
    (_, weight, bias, _), vocab = target, len(target.weight)
    path = choice_path(
        Variant(rows.device, rows.dtype, vocab, count, None, None if bias is None else bias.dtype)
    )
    if vocab % _ALIGNMENT:
        weight = F.pad(weight, (0, 0, 0, -vocab % _ALIGNMENT))
    parts = rows.flatten(0, -2).split(max(1, _LOGITS_AT_ONCE // vocab))
    best = [path.best_candidates(product32(part, weight.T)[:, :vocab], bias, count) for part in parts]
    return Candidates(
        *(torch.cat(pieces).view(*rows.shape[:-1], count) for pieces in zip(*best, strict=True))
    )


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1e-9)
