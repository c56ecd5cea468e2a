"""transformers spells RMS norms and some GELUs as eight operations each. PyTorch has them as one."""

import copy
import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation


def shorten(twins: Iterable[Any]) -> None:
    """Replace the forward of each twin that is such a GELU, or is seen to compute a plain RMS norm."""
    plain: dict[Any, bool] = {}
    for twin in twins:
        if "forward" in vars(twin):
            continue
        if type(twin) in (FastGELUActivation, NewGELUActivation):
            vars(twin)["forward"] = partial(F.gelu, approximate="tanh")
        epsilon = vars(twin).get("variance_epsilon")
        if epsilon is None or list(twin._parameters) != ["weight"] or twin._modules:
            continue
        settings = (value for value in vars(twin).values() if isinstance(value, int | float | str))
        kind = (type(twin), twin.weight.shape, *settings)
        if kind not in plain:
            plain[kind] = _is_plain(twin, epsilon)
        if plain[kind]:
            vars(twin)["forward"] = partial(_normalized, copy.copy(twin), epsilon)


def _normalized(norm: Any, epsilon: float, x: Tensor) -> Tensor:
    weight = norm.weight
    if x.dtype is not weight.dtype or x.shape[-1] != len(weight):
        return norm.forward(x)
    return F.rms_norm(x, weight.shape, weight, epsilon)


def _is_plain(norm: Any, epsilon: float) -> bool:
    if norm.weight.ndim != 1 or norm._buffers or len(inspect.signature(norm.forward).parameters) != 1:
        return False
    generator = torch.Generator("cpu").manual_seed(0)
    weight, large, small = (
        torch.randn(3, len(norm.weight), generator=generator, device="cpu", dtype=torch.float32) + 1
    )
    x = torch.stack([1e3 * large, epsilon**0.5 * small])
    probe = copy.copy(norm)
    probe._parameters = {"weight": nn.Parameter(weight, requires_grad=False)}
    expected = F.rms_norm(x, weight.shape, weight, epsilon)
    try:
        return torch.allclose(probe.forward(x), expected, rtol=1e-5, atol=0)
    except Exception:  # a kernel that runs only on the model's device, say
        return False
