"""`PackedHead`: tokens from hidden states."""

import torch
from torch import Tensor

from logitless.head import checked_head
from logitless.sampling.options import Real, Sampled, Whole, checked_options
from logitless.sampling.sampler import draw


class PackedHead:
    def __init__(
        self,
        weight: Tensor,
        *,
        bits: int | None = None,
        bias: Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        self.head = checked_head(
            weight, weight.detach(), bias if bias is None else bias.detach(), logit_scale, softcap
        )[1]
        self.bits = 16

    @staticmethod
    def extra_bytes(weight: Tensor, bits: int | None = None) -> int:
        return 0

    def repack(self, like: Tensor | None = None) -> None:
        pass

    def logits(
        self,
        hidden: Tensor,
        *,
        suppress: Tensor | None = None,
        seen: Tensor | None = None,
        repetition_penalty: float = 1.0,
    ) -> Tensor:
        logits = self.head.logits(hidden.detach().reshape(-1, self.head.dim)).view(*hidden.shape[:-1], -1)
        if seen is not None:
            penalized = torch.where(logits < 0, logits * repetition_penalty, logits / repetition_penalty)
            logits = torch.where(seen, penalized, logits)
        return logits if suppress is None else logits.masked_fill(suppress, -torch.inf)

    def sample(
        self,
        hidden: Tensor,
        *,
        temperature: Real = 1.0,
        top_k: Whole = 0,
        top_p: Real = 1.0,
        min_p: Real = 0.0,
        seed: Whole | None = None,
        step: Whole = 0,
        stats: bool = False,
        suppress: Tensor | None = None,
        seen: Tensor | None = None,
        repetition_penalty: float = 1.0,
    ) -> Sampled:
        shape = hidden.shape[:-1]
        options = checked_options(shape, hidden.device, temperature, top_k, top_p, min_p, seed, step)
        logits = self.logits(hidden, suppress=suppress, seen=seen, repetition_penalty=repetition_penalty)
        return draw(logits.view(-1, self.head.vocab), options, stats).shaped(shape)
