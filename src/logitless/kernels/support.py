"""Where Triton kernels are meant to run, before any self-test."""

import os
from contextlib import AbstractContextManager

import torch

DEVICE_TYPES = {"cuda"}
_OFF = {"0", "false", "no", "off", "none"}


def unsupported(device: torch.device, dtype: torch.dtype | None = None) -> str | None:
    """Why no Triton path is tried for this device and products of this dtype, or None if one is."""
    if os.environ.get("LOGITLESS", "").strip().lower() in _OFF:
        return "the LOGITLESS environment variable turns Triton off"
    if device.type not in DEVICE_TYPES:
        return f"Triton kernels do not run on {device.type}"
    if dtype == torch.float32:
        return "float32 is bound by its products, which PyTorch's own kernels do best"
    return None


def on_device(device: torch.device) -> AbstractContextManager[None]:
    """Triton launches on the current GPU, wherever the tensors are."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)
