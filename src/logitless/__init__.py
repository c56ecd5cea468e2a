"""The output head of a language model, without the logits."""

from logitless.integrations import can_patch, patch, unpatch
from logitless.loss import linear_cross_entropy, linear_divergence, linear_log_probs

__all__ = ["can_patch", "linear_cross_entropy", "linear_divergence", "linear_log_probs", "patch", "unpatch"]
