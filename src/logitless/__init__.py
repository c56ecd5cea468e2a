"""The output head of a language model, without the logits."""

from logitless.loss import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
