"""The output head of a language model, without the logits."""

from logitless.integrations import can_patch, patch, unpatch
from logitless.loss import linear_cross_entropy

__all__ = ["can_patch", "linear_cross_entropy", "patch", "unpatch"]
