"""Filters and draws, the packed head, and the denoising step."""

from logitless.sampling.denoising.result import Denoised
from logitless.sampling.denoising.step import denoise
from logitless.sampling.options import Sampled, row_seeds
from logitless.sampling.packed_head import PackedHead
from logitless.sampling.sampler import sample

__all__ = ["Denoised", "PackedHead", "Sampled", "denoise", "row_seeds", "sample"]
