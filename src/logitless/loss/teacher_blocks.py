"""The dense engine's blocks for a divergence: two heads' float32 logits, compared row by row.

With q the student, p the teacher and m their mixture, the gradient with respect to the student's logits
is `q - p` for the forward KL, and otherwise a multiple of `q * (log(q / m) - KL(q || m))`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.head import Head
from logitless.loss import portable
from logitless.loss.blocks import Finish, LogitGradient
from logitless.loss.job import (
    COUNTED,
    DIVERGENCE,
    LSE,
    MEAN_LOG_RATIO,
    STAT_COLUMNS,
    TEACHER_LSE,
    Asked,
    Tokens,
    Upstream,
)


class TeacherBlocks(NamedTuple):
    """The products are PyTorch's. `raw` makes a head's operand for the two row-wise steps."""

    NAME: str
    bytes_per_logit: int
    raw: Callable[[Head, Tensor], Tensor]
    summarize: Callable[[Head, Tensor, Tensor, Tokens, float], Tensor]
    differentiate: Callable[[Head, Tensor, Tensor, float, Tensor, Tensor], Tensor]
    rescale: Callable[[Tensor, Tensor, Tensor], None]

    def logit_bytes(self, head: Head) -> int:
        return self.bytes_per_logit

    def statistics_bytes(self, head: Head) -> int:
        return self.bytes_per_logit * head.vocab

    def chunk_tokens(self, head: Head) -> int:
        return max(1024 if self.NAME == "dense" else 128, 2**27 // self.statistics_bytes(head))

    def statistics(self, head: Head, tokens: Tokens, asked: Asked) -> Tensor:
        return self.statistics_for_backward(head, tokens, asked)[0]

    def statistics_for_backward(self, head: Head, tokens: Tokens, asked: Asked) -> tuple[Tensor, Finish]:
        pair = self._pair(head, tokens)

        def finish(head: Head, _: Tokens, asked: Asked, stats: Tensor, upstream: Upstream) -> LogitGradient:
            return LogitGradient(self.differentiate(head, *pair, asked.beta, stats, upstream.nll))

        return self.summarize(head, *pair, tokens, asked.beta), finish

    def logit_gradient(
        self, first: int, head: Head, tokens: Tokens, asked: Asked, stats: Tensor, upstream: Upstream
    ) -> LogitGradient:
        return LogitGradient(
            self.differentiate(head, *self._pair(head, tokens), asked.beta, stats, upstream.nll)
        )

    def _pair(self, head: Head, tokens: Tokens) -> tuple[Tensor, Tensor]:
        assert head.teacher is not None and tokens.teacher is not None
        return self.raw(head, tokens.hidden), self.raw(head.teacher, tokens.teacher)


def _log_mixture(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    if beta == 1:
        return teacher
    # Exact where the two agree, so that a student equal to its teacher gets zero.
    top = torch.maximum(student, teacher).clamp_(min=-1e30)
    return torch.lerp((student - top).exp_(), (teacher - top).exp_(), beta).log_().add_(top)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p - log_q).masked_fill_(log_p.isneginf(), 0).mul_(log_p.exp()).sum(1)


def _summarize(head: Head, student: Tensor, teacher: Tensor, tokens: Tokens, beta: float) -> Tensor:
    stats = student.new_zeros(len(student), STAT_COLUMNS)
    stats[:, LSE], stats[:, TEACHER_LSE], stats[:, COUNTED] = student.logsumexp(1), teacher.logsumexp(1), 1
    student, teacher = student.log_softmax(1), teacher.log_softmax(1)
    if beta == 0:
        value = _kl(teacher, student)
    else:
        mixture = _log_mixture(student, teacher, beta)
        value = stats[:, MEAN_LOG_RATIO] = _kl(student, mixture)
        if beta < 1:
            value = torch.lerp(value, _kl(teacher, mixture), beta)
    stats[:, DIVERGENCE] = value.clamp(min=0)
    return stats.masked_fill_((tokens.labels == tokens.ignore_index)[:, None], 0)


def _differentiate(
    head: Head, student: Tensor, teacher: Tensor, beta: float, stats: Tensor, rate: Tensor
) -> Tensor:
    slope = portable.cap_slope(head, student)
    student, teacher = student.sub_(stats[:, LSE, None]), teacher.sub_(stats[:, TEACHER_LSE, None])
    if beta == 0:
        gradient = student.exp_().sub_(teacher.exp_())
    else:
        ratio = (student - _log_mixture(student, teacher, beta)).masked_fill_(student == -math.inf, 0)
        gradient = ratio.sub_(stats[:, MEAN_LOG_RATIO, None]).mul_(student.exp_())
    gradient *= rate[:, None] * (head.scale * student_share(beta))
    if slope is not None:
        gradient *= slope
    return gradient.masked_fill_(stats[:, COUNTED, None] == 0, 0).to(head.weight.dtype)


def student_share(beta: float) -> float:
    """The weight of the term that the student's gradient comes from."""
    return 1 - beta if 0 < beta < 1 else 1.0


PORTABLE = TeacherBlocks("portable", 32, Head.logits, _summarize, _differentiate, portable.rescale)
