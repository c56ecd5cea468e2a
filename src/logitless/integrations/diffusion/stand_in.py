"""What plays `self` in transformers' `generate`, so that a call changes nothing on the model or its class."""

from types import MethodType
from typing import Any

from logitless.integrations.diffusion.obstacles import has_stock_forward
from logitless.integrations.report import Report


class StandIn:
    """The model for one call, except for the methods that a subclass defines."""

    def __init__(self, model: Any, report: Report) -> None:
        self._model, self._report = model, report
        # torch.compile keeps its builds by function, so stock's own lets it reuse them.
        self.forward = MethodType(type(model).forward, model) if has_stock_forward(model) else model.forward

    def __getattr__(self, name: str) -> Any:
        # Those that the model kept from an earlier call are bound to that call's sampler.
        if name.startswith("_compiled"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def _compile_functions(self, sampler: Any, stopping: Any) -> Any:
        return type(self._model)._compile_functions(self, sampler, stopping)
