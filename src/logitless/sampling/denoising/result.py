"""What the denoising step gives."""

from typing import NamedTuple

import torch
from torch import Tensor

CANVAS = 256  # rows at a time: enough for the products to outlast reading the head


class Denoised(NamedTuple):
    tokens: Tensor
    argmax: Tensor
    entropy: Tensor
    soft_embeddings: Tensor

    @staticmethod
    def unwritten(hidden: Tensor) -> "Denoised":
        dtypes = (torch.int64, torch.int64, torch.float32)
        return Denoised._make(
            [*(hidden.new_empty(hidden.shape[0], dtype=x) for x in dtypes), torch.empty_like(hidden)]
        )
