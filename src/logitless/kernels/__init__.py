"""Triton pieces that several ops share. Only `custom_ops`, `support` and `tiles` import without Triton."""
