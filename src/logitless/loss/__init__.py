"""Losses over the vocabulary that never hold all the logits."""

from logitless.loss.cross_entropy import linear_cross_entropy
from logitless.loss.divergence import linear_divergence
from logitless.loss.log_probs import linear_log_probs

__all__ = ["linear_cross_entropy", "linear_divergence", "linear_log_probs"]
