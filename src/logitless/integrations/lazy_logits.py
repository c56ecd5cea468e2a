"""A tensor that stands for the logits, and computes them only if their values are needed."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from logitless.integrations.operands import Operands
from logitless.integrations.projection import Projection
from logitless.integrations.sharding import is_fsdp_hook
from logitless.integrations.tail import Tail

aten = torch.ops.aten


@dataclass
class Recipe:
    """How to get a lazy tensor's values, and the values once built. Aliases share one recipe."""

    projection: Projection
    tail: Tail
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    values: Tensor | None = None


def _on_values(name: str) -> Any:
    """A tensor method that reads memory without dispatching, run on the built values."""

    @torch.compiler.disable
    def method(self: "LazyLogits", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._plain(name), name)(*args, **kwargs)

    return method


def _warn_of_missing_gradient(name: str) -> None:
    warnings.warn(
        f"{name}: the gradient of a patched model's own loss does not pass through its logits. "
        "To see it there, compute the loss from the logits, or unpatch the model.",
        stacklevel=3,
    )


class LazyLogits(Tensor):
    """Sits below autograd, so it has the graph that real logits would have.

    Scaling, capping and trimming inside the model's forward pass stay lazy and are recorded in the
    recipe's tail. So do the copies that accelerate and DistributedDataParallel make of every output.
    Any other operation builds the values, once, and runs on them.
    """

    recipe: Recipe

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, recipe: Recipe, dtype: torch.dtype, strides: Any = None) -> "LazyLogits":
        hidden = recipe.projection.hidden
        shape = (*hidden.shape[:-1], recipe.tail.width)
        logits: Any = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=hidden.device)
        logits.recipe = recipe
        return logits

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls):
            if op.overloadpacket is aten.to:  # inference mode does not split it into `_to_copy` for us
                return op.decompose(*args, **kwargs)
            if (deferred := args[0]._defer(op, args[1:], kwargs)) is not None:
                return deferred
        args, kwargs = tree_map_only(
            cls, lambda lazy: lazy._build(op.overloadpacket.__name__), (args, kwargs)
        )
        return op(*args, **kwargs)

    def _defer(self, op: Any, operands: tuple[Any, ...], kwargs: dict[str, Any]) -> "LazyLogits | None":
        recipe = self.recipe
        if op in (aten.detach.default, aten.alias.default):
            with torch.inference_mode(self.is_inference()):
                return LazyLogits(recipe, self.dtype, self.stride())
        if recipe.values is not None:
            return None
        in_forward = recipe.projection.in_forward
        tail: Tail | None = None
        if op is aten._to_copy.default:
            if kwargs.get("dtype") is torch.float32 and kwargs.get("device") in (None, self.device):
                tail = recipe.tail
        elif _in_autograd_function():
            # DistributedDataParallel clones in one. Before the loss, one could hide another gradient.
            if op is aten.clone.default and not in_forward:
                tail = recipe.tail
        elif in_forward:
            tail = recipe.tail.then(op, operands, self.ndim)
        if tail is None:
            return None
        steps = (*recipe.steps, lambda values: op(values, *operands, **kwargs))
        strides = self.stride() if op.is_view else None
        return LazyLogits(Recipe(recipe.projection, tail, steps), kwargs.get("dtype", self.dtype), strides)

    def _build(self, needed_for: str) -> Tensor:
        recipe = self.recipe
        if recipe.values is None:
            with torch.inference_mode(self.is_inference()), torch.no_grad():
                values = recipe.projection.compute(needed_for)
                for step in recipe.steps:
                    values = step(values)
            recipe.values = values
        return recipe.values

    def _plain(self, needed_for: str) -> Tensor:
        """An ordinary tensor with these values, in this tensor's place in the graph."""
        self._build(needed_for)
        return self.view_as(self) if self.requires_grad else self._build(needed_for)

    # `detach` and `cpu` are how scripts keep logits for later, so they must not stay lazy.
    detach = _on_values("detach")
    cpu = _on_values("cpu")
    numpy = _on_values("numpy")
    tolist = _on_values("tolist")
    data_ptr = _on_values("data_ptr")
    untyped_storage = _on_values("untyped_storage")
    __dlpack__ = _on_values("__dlpack__")
    __reduce_ex__ = _on_values("__reduce_ex__")
    __deepcopy__ = _on_values("__deepcopy__")
    __repr__ = _on_values("__repr__")

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        if is_fsdp_hook(hook):
            return Tensor.register_hook(self, hook)
        _warn_of_missing_gradient("register_hook")
        # Under FSDP2 the loss runs these hooks without a gradient.
        return Tensor.register_hook(self, lambda grad: None if grad is None else hook(grad))

    def retain_grad(self) -> None:
        _warn_of_missing_gradient("retain_grad")
        Tensor.retain_grad(self)


def _in_autograd_function() -> bool:
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class _LazyLinear(torch.autograd.Function):
    """Backward runs only if something other than the fused loss depends on the logits."""

    @staticmethod
    def forward(ctx: Any, projection: Projection, *tensors: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        rows = len(Operands(*tensors).weight)
        return LazyLogits(Recipe(projection, Tail(head_rows=rows, width=rows)), projection.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        hidden, weight, _, features, up = ctx.saved_tensors
        _, needs_hidden, needs_weight, needs_bias, needs_features, needs_up = ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        return (
            None,
            grad @ weight.to(grad.dtype) if needs_hidden else None,
            rows.T @ hidden.reshape(len(rows), -1).to(grad.dtype) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
            grad @ up.to(grad.dtype) if needs_features else None,
            rows.T @ features.reshape(len(rows), -1).to(grad.dtype) if needs_up else None,
        )


def lazy_linear(operands: Operands, projection: Projection) -> LazyLogits:
    """The product of `operands`, not computed yet."""
    return _LazyLinear.apply(projection, *operands)
