"""Losses over the vocabulary that never hold all the logits."""

from logitless.loss.reference import cross_entropy as linear_cross_entropy

__all__ = ["linear_cross_entropy"]
