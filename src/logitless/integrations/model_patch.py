"""The state that a patched model carries, and the methods that it gets."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial, update_wrapper, wraps
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator

from logitless.integrations import trl_seam
from logitless.integrations.decoding.kept import Kept
from logitless.integrations.fused_call import FusedCall
from logitless.integrations.projection import drop_head_copies
from logitless.integrations.report import Report
from logitless.integrations.tail import Tail
from logitless.integrations.targets import Targets

_ATTRIBUTE = "_logitless"
_ONE_GRAPH = "fullgraph=True allows no graph break at the head"


@dataclass
class ModelPatch:
    """Lives on the model and holds no reference to it, so copies and pickles get their own."""

    report: Report
    bitwise: bool = False
    active: bool = True
    fuses_loss: bool = False
    routes_generate: bool = False
    denoises: bool = False
    kept: Kept = field(default_factory=Kept)
    expected: Tail | None = None
    replaced_forward: Callable[..., Any] | None = None
    """The instance's own forward before the patch, such as accelerate's autocast wrapper."""

    def record(self, call: FusedCall) -> None:
        """Keep what a trial or a real call showed about the model."""
        self.expected = call.expected
        if call.obstacle:
            self.report.leave_stock("loss", call.obstacle)
        else:
            self.report.take_over("loss", f"cross-entropy, {call.tail}")


def patch_of(model: nn.Module) -> ModelPatch | None:
    patch = _installed(model)
    return patch if patch is not None and patch.active else None


def install(model: nn.Module, patch: ModelPatch) -> None:
    attributes = vars(model)
    if (buried := _installed(model)) is not None:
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
    attributes[_ATTRIBUTE] = patch


def uninstall(model: nn.Module) -> None:
    attributes = vars(model)
    if _ATTRIBUTE not in attributes:
        return
    attributes[_ATTRIBUTE].kept.forget()
    if not _installed(model):
        _take_off(model)
    elif getattr(model.forward, "__func__", None) is _patched_function(type(model).forward):
        _strip(model)
    else:
        # Someone has wrapped our forward since. Their wrapper must stay, so ours only steps aside.
        attributes[_ATTRIBUTE].active = False


def stock_forward(model: nn.Module) -> Callable[..., Any]:
    """The model's forward as it would be without the patch."""
    patch = getattr(model, _ATTRIBUTE, None)
    if patch is None:
        return model.forward
    return partial(type(model).forward, model) if patch.replaced_forward is None else patch.replaced_forward


def _installed(model: nn.Module) -> ModelPatch | None:
    """The model's patch, unless someone has put the class's forward back, as accelerate's unwrapping can."""
    forward = getattr(model.forward, "__func__", None)
    restored = forward in (type(model).forward, inspect.unwrap(type(model).forward))
    return None if restored else vars(model).get(_ATTRIBUTE)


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
    return attributes.pop(_ATTRIBUTE)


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
        self.__func__ = _patched_function(type(model).forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.__func__
        return function(self.__self__, *args, **kwargs)


class _StockReplicator(_ModelCallable):
    """DataParallel copies attributes as they are, so a replica's forward would run the original model."""

    def __call__(self) -> nn.Module:
        model = self.__self__
        replica = type(model)._replicate_for_data_parallel(model)
        _strip(replica)
        if (report := _fusing_report(model)) is not None:
            report.leave_stock("loss", "DataParallel runs unpatched replicas (use DistributedDataParallel)")
        return replica


class _HeadGetter(_ModelCallable):
    """TRL may be imported after the patch, and its forward goes around ours. But it asks for the head."""

    def __call__(self) -> nn.Module:
        model: Any = self.__self__
        report = _fusing_report(model)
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
        patch = vars(model).get(_ATTRIBUTE)
        if patch is None or not (patch.active and patch.routes_generate):
            return self._stock(model, *args, **kwargs)
        if patch.denoises:
            from logitless.integrations.diffusion import route

            return route.generate(model, patch.bitwise, patch.report, args, kwargs)
        return generate(model, patch.kept, patch.report, args, kwargs)


class _ReleasingTrain(_ModelCallable):
    def __call__(self, mode: bool = True) -> nn.Module:
        model = self.__self__
        if mode and (patch := vars(model).get(_ATTRIBUTE)):
            patch.kept.release()
        return type(model).train(model, mode)


class _ReleasingApply(_ModelCallable):
    """`to`, `cpu` and `half` come through here."""

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = self.__self__
        if patch := vars(model).get(_ATTRIBUTE):
            patch.kept.forget()
        return type(model)._apply(model, *args, **kwargs)


_DECODING_METHODS = {"generate": _RoutedGenerate, "train": _ReleasingTrain, "_apply": _ReleasingApply}


def generate_replaced(model: nn.Module) -> bool:
    return not isinstance(vars(model).get("generate"), _RoutedGenerate | None)


def _fusing_report(model: nn.Module) -> Report | None:
    patch = patch_of(model)
    return patch.report if patch is not None and patch.fuses_loss else None


@torch.compiler.assume_constant_result
def _connect_trl() -> str | None:
    """torch.compile runs this while tracing, without a graph break."""
    return trl_seam.connect(_fusing_report)


@cache
def _patched_function(class_forward: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(class_forward)
    names = list(signature.parameters)[1:]
    position = names.index("labels") if "labels" in names else len(names)

    @wraps(class_forward)
    def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if position < len(args) else kwargs.get("labels")
        patch = getattr(model, _ATTRIBUTE, None)
        if patch is None:  # a reference to this function has outlived the patch
            return class_forward(model, *args, **kwargs)
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            patch.kept.release()  # training, though perhaps without `train()`
        if labels is None or not patch.fuses_loss or not patch.active or _exporting():
            return stock_forward(model)(*args, **kwargs)
        if kwargs.get("fused_lm_head"):  # patched after TRL: its forward is below ours, and has its own seam
            return stock_forward(model)(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() and _tracing_one_graph():
            patch.report.leave_stock("loss", _ONE_GRAPH)
            return stock_forward(model)(*args, **kwargs)
        return _forward_with_labels(model, stock_forward(model), labels, args, kwargs)

    # accelerate takes its own wrapper off by following `__wrapped__` to the end, so end it here.
    vars(forward).pop("__wrapped__")
    vars(forward)["__signature__"] = signature
    return forward


@torch.compiler.assume_constant_result
def _exporting() -> bool:
    """Traced rather than run, torch 2.11 answers True under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _tracing_one_graph() -> bool:
    """Runs once, while tracing. Lazy logits cannot come out of a compiled graph, so they need a break."""
    one_graph = InstructionTranslator.current_tx().one_graph
    if one_graph:
        warnings.warn(f"logitless keeps the stock loss: {_ONE_GRAPH}", stacklevel=2)
    return one_graph


# torch.compile leaves the bookkeeping alone, and still compiles the model's forward inside it.
@torch.compiler.disable(recursive=False)
def _forward_with_labels(
    model: nn.Module, forward: Callable[..., Any], labels: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    call = _start(model, labels, kwargs)
    try:
        outputs = forward(*args, **kwargs)
    finally:
        _stop(call)
    _count(call)
    return outputs


@torch.compiler.disable
def _start(model: nn.Module, labels: Any, kwargs: dict[str, Any]) -> FusedCall:
    drop_head_copies()
    patch = vars(model)[_ATTRIBUTE]
    call = FusedCall(
        model, Targets.from_arguments(**kwargs | {"labels": labels}), patch.expected, patch.report
    )
    call.start()
    return call


_stop = torch.compiler.disable(FusedCall.stop)


@torch.compiler.disable
def _count(call: FusedCall) -> None:
    vars(call.model)[_ATTRIBUTE].record(call)
    call.report.count(engine=call.engine, obstacle=call.obstacle)
