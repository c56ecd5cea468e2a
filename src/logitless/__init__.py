"""The output head of a language model, without the logits."""

from logitless import counter, dflash
from logitless.integrations import Decoder, can_patch, patch, unpatch
from logitless.loss import linear_cross_entropy, linear_divergence, linear_log_probs
from logitless.sampling import PackedHead, canvas, denoise, sample

__all__ = [
    "Decoder",
    "PackedHead",
    "can_patch",
    "canvas",
    "counter",
    "denoise",
    "dflash",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "patch",
    "sample",
    "unpatch",
]
