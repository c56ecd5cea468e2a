"""What TRL's fused head computes, on our engines."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.integrations.operands import Operands
from logitless.loss import linear_log_probs

OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


class Request(NamedTuple):
    """The arguments of TRL's `ChunkedLogProbFunction`, under its names and in its order."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None
    score_ids: Tensor | None
    vocab_size: int | None

    def obstacle(self) -> str | None:
        """Why only TRL's own function can answer this, or None."""
        if self.support_ids is not None or self.score_ids is not None:
            return "TRL asks for log-probabilities over chosen ids (support_ids or score_ids)"
        if unknown := [name for name in self.outputs if name not in OUTPUTS]:
            return f"TRL asks for {', '.join(unknown)}"
        if "mean_logits" in self.outputs and self.final_logit_softcapping is not None:
            return "TRL asks for the mean of capped logits"
        return None

    def answer(self) -> tuple[Tensor | None, ...]:
        """`OUTPUTS`, with None for those not asked for, and None for the scores of `score_ids`."""
        head = Operands(self.hidden, self.weight, self.bias).first_entries(self.vocab_size)
        if not torch.is_autocast_enabled(self.hidden.device.type):
            head = head._replace(weight=head.weight.to(self.hidden.dtype))  # as TRL does
        score = partial(
            linear_log_probs,
            head.hidden,
            head.weight,
            self.targets,
            bias=head.bias,
            logit_scale=self.logit_scale,
            softcap=self.final_logit_softcapping,
        )
        scores = score(temperature=self.temperature, entropy="entropy" in self.outputs)
        log_sum_sq_probs = mean_logits = is_top1 = None
        with torch.no_grad():
            if "log_sum_sq_probs" in self.outputs:  # squaring probabilities halves the temperature
                log_sum_sq_probs = score(temperature=self.temperature / 2).lse - 2 * scores.lse
            if "mean_logits" in self.outputs:
                mean_logits = _mean_logits(head) * (self.logit_scale / self.temperature)
            if "is_top1" in self.outputs:
                is_top1 = scores.argmax == self.targets
        return scores.log_probs, scores.entropy, log_sum_sq_probs, mean_logits, is_top1, None


def _mean_logits(head: Operands) -> Tensor:
    """The mean of the logits is the logit of the head's mean row."""
    with torch.autocast(head.hidden.device.type, enabled=False):
        means = head.hidden.float() @ head.weight.mean(0, dtype=torch.float32)
    return means if head.bias is None else means + head.bias.mean(dtype=torch.float32)
