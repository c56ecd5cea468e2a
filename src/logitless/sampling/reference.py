"""What a draw is, by a full sort in float64."""

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.head import Head
from logitless.sampling.gumbel import gumbel
from logitless.sampling.options import Options, Sampled


def logits(
    head: Head, hidden: Tensor, dtype: torch.dtype = torch.float64, wide: torch.dtype | None = None
) -> Tensor:
    """The linear layer in `dtype`, and what follows it in `wide`."""
    bias = None if head.bias is None else head.bias.to(dtype)
    scaled = F.linear(hidden.to(dtype), head.weight.to(dtype), bias).to(wide or dtype) * head.scale
    return scaled if head.softcap is None else head.softcap * torch.tanh(scaled / head.softcap)


def draw(logits: Tensor, options: Options, dtype: torch.dtype = torch.float64) -> Sampled:
    """From `[rows, vocab]` logits, none of them NaN or +inf."""
    rows, vocab = logits.shape
    temperature, top_k, top_p, min_p, seed, step = options.by_row(rows, logits.device)
    ordered, ids = logits.to(dtype).sort(dim=1, descending=True, stable=True)
    scaled = ordered / temperature.where(temperature > 0, 1).to(dtype)[:, None]
    rank = torch.arange(vocab, device=logits.device)
    kept = rank < top_k.where(top_k > 0, vocab).where(temperature > 0, 1)[:, None]
    shares = scaled.masked_fill(~kept, -torch.inf).softmax(1)
    kept &= (shares.cumsum(1) - shares < top_p[:, None]) | (top_p[:, None] == 1) | (rank == 0)
    kept &= shares >= min_p[:, None] * shares[:, :1]
    winner = (scaled + gumbel(seed, step, ids)).masked_fill(~kept, -torch.inf).argmax(1, keepdim=True)
    log_probs = scaled.log_softmax(1)
    entropy = torch.special.entr(log_probs.exp()).sum(1)
    ok = torch.ones(rows, dtype=torch.bool, device=logits.device)
    return Sampled(ids.gather(1, winner)[:, 0], ok, ids[:, 0], log_probs.gather(1, winner)[:, 0], entropy)
