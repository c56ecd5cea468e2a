"""A second set of modules over a model's own tensors, to change without touching the model."""

import copy
import operator
from itertools import chain
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def twin_of(model: nn.Module) -> dict[nn.Module, Any]:
    """Each module's twin. Twins have their own attributes and configs, and no hooks."""
    twins: dict[nn.Module, Any] = {module: object.__new__(type(module)) for module in model.modules()}
    configs: dict[int, Any] = {}
    for module, twin in twins.items():
        for name, value in vars(module).items():
            if isinstance(value, dict):
                value = type(value)() if "_hooks" in name else value.copy()
            elif isinstance(value, PreTrainedConfig):
                value = copy.deepcopy(value, configs)
            elif callable(value) and getattr(value, "__self__", None) is module:
                if type(value) is not MethodType:  # the patch's own methods
                    continue
                value = MethodType(value.__func__, twin)
            vars(twin)[name] = value
        twin._modules = {name: twins.get(child) for name, child in module._modules.items()}  # type: ignore[arg-type]
        vars(twin).pop("_compiled_call_impl", None)
    vars(twins[model]).pop("forward", None)
    return twins


class Fingerprint:
    """Tells whether a model has changed in any way but its tensors' values: what a graph would not follow."""

    def __init__(self, model: nn.Module) -> None:
        self._outermost, *namespaces = map(vars, model.modules())
        values = [*self._own_values(), *(value for namespace in namespaces for value in namespace.values())]
        configs = {id(value): value for value in values if isinstance(value, PreTrainedConfig)}
        nested = (
            value
            for namespace in (self._outermost, *namespaces)
            for name, value in namespace.items()
            if isinstance(value, dict) and (name in _FORWARD_HOOKS or "_hooks" not in name)
        )
        dicts = [*namespaces, *map(vars, configs.values()), *nested]
        self._views: list[Any] = [mapping.values() for mapping in dicts]
        self._views += [value for value in values if type(value) is list]
        self._held = list(chain(self._own_values(), *self._views))
        self._tensors = [value for value in self._held if isinstance(value, Tensor) and not value.is_sparse]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def holds(self) -> bool:
        now = list(chain(self._own_values(), *self._views))
        same = len(now) == len(self._held) and all(map(operator.is_, now, self._held))
        return same and list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def _own_values(self) -> list[Any]:
        """Trainers swap the generation config around every call."""
        return [value for name, value in self._outermost.items() if name != "generation_config"]
