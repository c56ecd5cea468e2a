"""What a logit is: `cap((hidden @ weight.T + bias) * scale)`, validated once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    up: Tensor | None = None  # [vocab, rank]: its product with low-rank features is added before the scale
    teacher: "Head | None" = None  # to be compared with, in place of labels

    @property
    def vocab(self) -> int:
        return self.weight.shape[0]

    @property
    def dim(self) -> int:
        return self.weight.shape[1]

    def entries(self, span: slice) -> "Head":
        """The head of a slice of the vocabulary."""
        bias, up = (None if rows is None else rows[span] for rows in (self.bias, self.up))
        return Head(
            self.weight[span], bias, self.scale, self.softcap, up, self.teacher and self.teacher.entries(span)
        )

    def logits(self, hidden: Tensor, features: Tensor | None = None) -> Tensor:
        """Float32 logits of `[tokens, dim]` hidden states, outside autograd."""
        logits = product32(hidden, self.weight.T)
        if self.up is not None and features is not None:
            product32(features, self.up.T, add_to=logits)
        return self.from_products(logits)

    def from_products(self, logits: Tensor) -> Tensor:
        """Bias, scale and cap, in place."""
        if self.bias is not None:
            logits += self.bias
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def product32(a: Tensor, b: Tensor, add_to: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`a @ b` in float32: added in place to `add_to`, or written to `out` on CUDA, if given.

    Only CUDA returns a 16-bit product unrounded; elsewhere it is rounded once, as stock rounds it.
    """
    if a.dtype == torch.float32:
        return torch.mm(a, b, out=out) if add_to is None else add_to.addmm_(a, b)
    if not a.is_cuda:
        return (a @ b).float() if add_to is None else add_to.add_(a @ b)
    if add_to is None:
        return torch.mm(a, b, out_dtype=torch.float32, out=out)
    return torch.addmm(add_to, a, b, out_dtype=torch.float32, out=add_to)


def aligned_spans(entries: int) -> tuple[slice, ...]:
    """Parts to multiply in turn: cuBLAS is several times slower on a length that is no multiple of 8."""
    body = entries - entries % 8
    return (slice(0, body), slice(body, entries)) if 0 < body < entries else (slice(0, entries),)


def is_dtensor(x: object) -> bool:
    return type(x).__name__ == "DTensor"  # importing the class takes a second


def check_tensor(name: str, tensor: Tensor, device: torch.device | None = None) -> None:
    """Refuse anything but a whole tensor on the device of the hidden states."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if is_dtensor(tensor):
        raise TypeError(f"{name} is a DTensor, which is not supported here; pass {name}.full_tensor()")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} but hidden is on {device}")


def checked_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    prefix: str = "",
) -> tuple[Tensor, Head]:
    """Validate the arguments that every op shares, and cast them as autocast would for `F.linear`."""
    if not isinstance(hidden, Tensor):
        raise TypeError(f"{prefix}hidden must be a tensor, not {type(hidden).__name__}")
    device = hidden.device
    check_tensor(prefix + "hidden", hidden, device)
    check_tensor(prefix + "weight", weight, device)
    if weight.ndim != 2 or 0 in weight.shape:
        raise ValueError(
            f"{prefix}weight must be [vocab, dim], not {tuple(weight.shape)}; "
            "a weight that FSDP or ZeRO-3 has sharded must be gathered first"
        )
    if hidden.ndim == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{prefix}hidden must be [..., {weight.shape[1]}] like weight, not {tuple(hidden.shape)}"
        )
    if bias is not None:
        check_tensor(prefix + "bias", bias, device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"{prefix}bias must be [{weight.shape[0]}] like weight, not {tuple(bias.shape)}")
    for name, tensor in (("hidden", hidden), ("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype not in DTYPES:
            raise TypeError(f"{prefix}{name} must be bfloat16, float16 or float32, not {tensor.dtype}")
    if not -math.inf < logit_scale < math.inf:
        raise ValueError(f"{prefix}logit_scale must be finite, not {logit_scale}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"{prefix}softcap must be positive and finite, or None, not {softcap}")

    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    elif weight.dtype != hidden.dtype:
        raise TypeError(
            f"{prefix}weight is {weight.dtype} but hidden is {hidden.dtype}; cast one, or use autocast"
        )
    return hidden, Head(weight, bias, float(logit_scale), None if softcap is None else float(softcap))
