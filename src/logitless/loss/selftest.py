"""Whether the loss's Triton path may serve a device and dtype."""

import torch


def triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the Triton path does not serve this device and dtype, or None if it does."""
    return "the loss has no Triton path"
