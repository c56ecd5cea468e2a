"""The methods that a patched model gets, as attributes of that one instance, and their removal."""

import inspect
from functools import update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import nn

from logitless.integrations import trl_seam
from logitless.integrations.model_patch import ATTRIBUTE, ModelPatch, fusing_report, installed
from logitless.integrations.patched_forward import patched_function


def install(model: nn.Module, patch: ModelPatch) -> None:
    attributes = vars(model)
    if (buried := installed(model)) is not None:
        patch.replaced_forward = buried.replaced_forward
    else:
        patch.replaced_forward = attributes.get("forward")
        # Not a hook: PEFT calls the `forward` of the model that it wraps directly.
        attributes["forward"] = _PatchedForward(model)
        attributes["_replicate_for_data_parallel"] = _StockReplicator(model)
        attributes.setdefault("get_output_embeddings", _HeadGetter(model))
    if patch.routes_generate:
        for name, method in _DECODING_METHODS.items():
            attributes.setdefault(name, method(model))
    attributes[ATTRIBUTE] = patch


def uninstall(model: nn.Module) -> None:
    attributes = vars(model)
    if ATTRIBUTE not in attributes:
        return
    attributes[ATTRIBUTE].kept.forget()
    if not installed(model):
        _take_off(model)
    elif getattr(model.forward, "__func__", None) is patched_function(type(model).forward):
        _strip(model)
    else:
        # Someone has wrapped our forward since. Their wrapper must stay, so ours only steps aside.
        attributes[ATTRIBUTE].active = False


def _strip(model: nn.Module) -> None:
    attributes = vars(model)
    del attributes["forward"]
    if (replaced := _take_off(model).replaced_forward) is not None:
        attributes["forward"] = replaced


def _take_off(model: nn.Module) -> ModelPatch:
    """Remove all that `install` added but the forward."""
    attributes = vars(model)
    del attributes["_replicate_for_data_parallel"]
    for name in ("get_output_embeddings", *_DECODING_METHODS):
        if isinstance(attributes.get(name), _ModelCallable):
            del attributes[name]
    return attributes.pop(ATTRIBUTE)


class _ModelCallable:
    """Like a bound method, but one that survives pickling."""

    def __init__(self, model: nn.Module) -> None:
        self.__self__ = model

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__self__,)


class _PatchedForward(_ModelCallable):
    """Has the stock signature, which Trainer and generate read, and a `__func__` for accelerate to wrap."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        # accelerate binds whatever `__wrapped__` leads to, so that must not be bound already.
        update_wrapper(self, type(model).forward, updated=())
        self.__signature__ = inspect.signature(MethodType(type(model).forward, model))
        self.__code__ = type(model).forward.__code__  # torch.export reads it
        self.__func__ = patched_function(type(model).forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.__func__
        return function(self.__self__, *args, **kwargs)


class _StockReplicator(_ModelCallable):
    """DataParallel copies attributes as they are, so a replica's forward would run the original model."""

    def __call__(self) -> nn.Module:
        model = self.__self__
        replica = type(model)._replicate_for_data_parallel(model)
        _strip(replica)
        if (report := fusing_report(model)) is not None:
            report.leave_stock("loss", "DataParallel runs unpatched replicas (use DistributedDataParallel)")
        return replica


class _HeadGetter(_ModelCallable):
    """TRL may be imported after the patch, and its forward goes around ours. But it asks for the head."""

    def __call__(self) -> nn.Module:
        model: Any = self.__self__
        report = fusing_report(model)
        if report is not None and (obstacle := _connect_trl()):
            report.leave_stock(trl_seam.PART, obstacle)
        return type(model).get_output_embeddings(model)


class _RoutedGenerate(_ModelCallable):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._stock = type(model).generate  # type: ignore[attr-defined]
        self.__doc__, self.__name__ = self._stock.__doc__, "generate"
        self.__signature__ = inspect.signature(MethodType(self._stock, model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from logitless.integrations.decoding.route import generate

        model = self.__self__
        patch = vars(model).get(ATTRIBUTE)
        if patch is None or not (patch.active and patch.routes_generate):
            return self._stock(model, *args, **kwargs)
        if patch.denoises:
            from logitless.integrations.diffusion import route

            return route.generate(model, patch.bitwise, patch.report, args, kwargs)
        return generate(model, patch.kept, patch.report, args, kwargs)


class _ReleasingTrain(_ModelCallable):
    def __call__(self, mode: bool = True) -> nn.Module:
        model = self.__self__
        if mode and (patch := vars(model).get(ATTRIBUTE)):
            patch.kept.release()
        return type(model).train(model, mode)


class _ReleasingApply(_ModelCallable):
    """`to`, `cpu` and `half` come through here."""

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = self.__self__
        if patch := vars(model).get(ATTRIBUTE):
            patch.kept.forget()
        return type(model)._apply(model, *args, **kwargs)


_DECODING_METHODS = {"generate": _RoutedGenerate, "train": _ReleasingTrain, "_apply": _ReleasingApply}


def generate_replaced(model: nn.Module) -> bool:
    return not isinstance(vars(model).get("generate"), _RoutedGenerate | None)


@torch.compiler.assume_constant_result
def _connect_trl() -> str | None:
    """torch.compile runs this while tracing, without a graph break."""
    return trl_seam.connect(fusing_report)
