"""Filters and draws, the packed head, and the denoising step."""

from logitless.sampling.options import Sampled, row_seeds
from logitless.sampling.packed_head import PackedHead
from logitless.sampling.sampler import sample

__all__ = ["PackedHead", "Sampled", "row_seeds", "sample"]
