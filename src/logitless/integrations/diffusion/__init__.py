"""transformers' DiffusionGemma: its own `generate` loop, around our denoising step."""
