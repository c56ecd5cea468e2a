"""The denoising step: a draw, the argmax, the entropy and soft embeddings from one set of logits."""
