"""Losses over the vocabulary that never hold all the logits."""

from logitless.loss.cross_entropy import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
