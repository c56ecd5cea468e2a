"""The output head of a language model, without the logits."""

from logitless import counter, dflash
from logitless.integrations import Decoder, can_patch, patch, unpatch
from logitless.loss import linear_cross_entropy, linear_divergence, linear_log_probs
from logitless.sampling import PackedHead, sample

__all__ = [
    "Decoder",
    "PackedHead",
    "can_patch",
    "counter",
    "dflash",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "patch",
    "sample",
    "unpatch",
]
