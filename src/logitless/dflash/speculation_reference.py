"""What a round does around its two passes, in PyTorch: the definition, and the portable path."""

import torch
from torch import Tensor

from logitless.decode.engine import FAILED, RUNNING, STOPPED
from logitless.sampling.gumbel import gumbel

NON_FINITE = -1  # the row of an outcome that follows its tokens


def draft_noise(tokens: Tensor, seeds: Tensor, lengths: Tensor, temperature: float) -> Tensor:
    """The noise that the target will add to `[batch, drafts, count]` candidates, in units of logits."""
    batch, drafts, _ = tokens.shape
    positions = lengths[:, None] + torch.arange(1, drafts + 1, device=tokens.device)
    seeds = seeds[:, None].expand(batch, drafts)
    return temperature * gumbel(seeds.flatten(), positions.flatten(), tokens.flatten(0, 1)).view_as(tokens)


def accept(
    state: Tensor,
    read: Tensor,
    drawn: Tensor,
    ok: Tensor,
    draft_logits: Tensor | None,
    status_after: Tensor,
    ends: Tensor,
) -> Tensor:
    """Emit the target's draws for as long as it had read the same tokens, and update an engine's `state`.

    Args:
        read: `[batch, rows]`: each anchor and its drafts.
        drawn: What the target drew to follow each. `ok` is its sampler's.
        draft_logits: The `[batch, rows - 1, count]` candidates', or None without drafts.
        status_after: For each id, the status that it leaves a sequence in.
        ends: The length at which each sequence has used its budget.

    Returns:
        The new state, with `rows` rows of tokens in which the newest fills the rest, and then whether a
        draft was not finite. A sequence that had ended stays as it was.
    """
    (lengths, status, newest), rows = state, torch.arange(read.shape[1], device=read.device)
    spent = lengths[:, None] + rows + 1 >= ends[:, None]
    after = status_after[drawn].masked_fill_(spent, STOPPED).masked_fill_(~ok, FAILED)
    goes_on = (after[:, :-1] == RUNNING) & (drawn[:, :-1] == read[:, 1:])
    last = goes_on.cumprod(1).sum(1, keepdim=True)
    running = status == RUNNING
    lengths = lengths + running * (last[:, 0] + 1)
    status = after.gather(1, last)[:, 0].where(running, status)
    tokens = drawn.gather(1, rows.minimum(last)).T.where(running, newest)
    faulty = torch.zeros_like(running) if draft_logits is None else ~draft_logits[..., 0].isfinite().all(1)
    torch.stack([lengths, status, tokens[-1]], out=state)
    return torch.cat([state[:2], tokens, (faulty & running).long()[None]])
