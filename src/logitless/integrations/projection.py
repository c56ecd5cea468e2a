"""The head's product, put off until someone needs it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.integrations.report import Report


class Projection:
    """The inputs of one call of a linear head, and the means to tell that they have changed since."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, report: Report) -> None:
        device = weight.device.type
        self.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        self.inputs = [tensor.detach() for tensor in (hidden, weight, bias) if tensor is not None]
        self.in_forward = True
        self.needed_for: str | None = None
        self._report = report
        self._versions = self._current_versions()
        # Fused optimizers and writes through `.data` leave version counters alone, but not the values.
        self._samples = [sample.clone() for sample in self._current_samples()]

    def compute(self, needed_for: str) -> Tensor:
        """The logits as the head would have returned them, without a graph."""
        if not self.in_forward and not self._unchanged():
            raise RuntimeError(
                "logitless builds `outputs.logits` when they are first read, but the head or its input has "
                "changed since the forward pass (an optimizer step?). Read them before the change, "
                "for example with `logits = outputs.logits.detach()`."
            )
        self.needed_for = self.needed_for or needed_for
        self._report.logits_built += 1
        with torch.autocast(self.inputs[0].device.type, enabled=False):
            return F.linear(*(tensor.to(self.dtype) for tensor in self.inputs)).contiguous()

    def _current_versions(self) -> list[int]:
        return [tensor._version for tensor in self.inputs if not tensor.is_inference()]

    def _current_samples(self) -> list[Tensor]:
        return [tensor[..., 0] if tensor.ndim > 1 else tensor for tensor in self.inputs]

    def _unchanged(self) -> bool:
        return self._versions == self._current_versions() and all(
            torch.allclose(then, now, rtol=0, atol=0, equal_nan=True)
            for then, now in zip(self._samples, self._current_samples(), strict=True)
        )
