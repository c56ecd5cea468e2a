"""Soft embeddings for a decoder that takes only logits."""

from typing import Any

import torch
from torch import Tensor


def hidden_states(model: Any, soft_embeddings: Tensor | None, /, **inputs: Any) -> Tensor:
    """The model's forward up to its head, conditioned on `softmax(logits) @ embeddings` if given."""
    if soft_embeddings is not None:
        inputs["self_conditioning_logits"] = _Embedded(soft_embeddings)
    return model.model(**inputs).last_hidden_state


class _Embedded:
    """Passes for logits through `torch.matmul(logits.softmax(...).to(...), embeddings)`, and nothing else."""

    def __init__(self, product: Tensor) -> None:
        self.product = product

    def softmax(self, *_: Any, **__: Any) -> "_Embedded":
        return self

    def to(self, *_: Any, **__: Any) -> "_Embedded":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].product if function is torch.matmul else NotImplemented
