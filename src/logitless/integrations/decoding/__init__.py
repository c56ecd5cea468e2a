"""Decoding a transformers model with our own cache, head and loop."""
