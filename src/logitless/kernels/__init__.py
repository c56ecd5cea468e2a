"""Triton pieces that several ops share. Only `support` and `tiles` import without Triton."""
