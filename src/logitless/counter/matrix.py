"""Counter weights as a module: the state in buffers, and a parameter that only receives the gradient."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from logitless.counter import codes
from logitless.counter.codes import TENSORS, State
from logitless.counter.paths import expand
from logitless.counter.products import coded_product

VERSION = 1
STORED = (*TENSORS, "layout")


class CounterMatrix(nn.Module):
    """A matrix of counter weights, or a stack of them.

    `handle` is a parameter of the weights' shape that holds no values. Its `grad` is their gradient, so
    accumulation, clipping, loss scaling and DDP treat it as they treat any other.
    """

    codes: Tensor
    scale: Tensor
    moment: Tensor
    steps: Tensor
    stream: Tensor
    handle: nn.Parameter
    owner: Callable[[], Any]  # its optimizer, held weakly
    wrapper: Callable[[], Any]  # the DDP that last ran it, likewise

    def __init__(self, state: State, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.width, self.ticks, self.revision = state.width, state.ticks, 0
        self.layout = torch.tensor([VERSION, state.ticks, state.width], dtype=torch.int32, device="cpu")
        for name, tensor in state.tensors().items():
            self.register_buffer(name, tensor)
        self._attach(dtype or torch.get_default_dtype(), trained=True)

    @property
    def state(self) -> State:
        return State(**self._buffers, width=self.width, ticks=self.ticks)  # type: ignore[arg-type]

    def dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """A new tensor of the weights that the model sees."""
        if matrix_of(handle := self.handle) is not self:
            raise RuntimeError("a counter layer's handle was replaced, as FSDP and DataParallel do: use DDP")
        if wrapper := DistributedDataParallel._get_active_ddp_module():
            self.wrapper = weakref.ref(wrapper)
        return expand(self.codes, self.scale, self.width, self.ticks, dtype or handle.dtype)

    def traced_product(self, rows: Tensor, ends: Tensor | None) -> Tensor:
        return coded_product(rows, self.handle, self.codes, self.scale, ends, self.ticks, False)

    def changed(self) -> None:
        """Make a backward pass fail if its forward pass saw the earlier weights."""
        vars(self)["revision"] += 1  # a module is slow to set attributes
        torch.autograd.graph.increment_version(self.codes)

    def extra_repr(self) -> str:
        return f"{'x'.join(map(str, self.state.shape))}, ticks={self.ticks}"

    def _hollow(self, dtype: torch.dtype) -> Tensor:
        # Strides of one rather than zero, since DDP copies into every parameter when it starts.
        shape = self.state.shape
        return self.scale.new_zeros(sum(shape), dtype=dtype).as_strided(shape, [1] * len(shape))

    def _attach(self, dtype: torch.dtype, trained: bool) -> None:
        self.owner = self.wrapper = _nobody
        self.handle = nn.Parameter(self._hollow(dtype))
        self.handle.register_post_accumulate_grad_hook(_hand_over)
        self.handle.requires_grad_(trained)
        vars(self.handle)["counter_matrix"] = weakref.ref(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves take everything along. A cast changes the gradient's dtype, and never the state's."""
        handle, gradient = self.handle, self.handle.grad
        like = fn(handle.new_empty(0))
        for name, tensor in self.state.tensors().items():
            moved = fn(tensor)
            setattr(self, name, moved if moved.dtype == tensor.dtype else tensor.to(like.device))
        if like.is_meta != handle.is_meta:
            self._attach(like.dtype, handle.requires_grad)
        elif (like.device, like.dtype) != (handle.device, handle.dtype):
            handle.grad, handle.data = None, self._hollow(like.dtype)
            handle.grad = None if gradient is None else fn(gradient)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets a handle of its own, and has no optimizer."""
        unlinked: dict[str, Any] = {"_parameters": {}, "owner": None, "wrapper": None}
        return super().__getstate__() | unlinked | {"handle": (self.handle.dtype, self.handle.requires_grad)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        dtype, trained = state.pop("handle")
        super().__setstate__(state)
        self._attach(dtype, trained)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in (self.state.tensors() | {"layout": self.layout}).items():
            destination[prefix + name] = tensor

    def stored_state(self, tensors: Mapping[str, Tensor], prefix: str) -> State:
        """This matrix's state in a checkpoint, once it is known to be sound."""
        where = f"cannot load the counter weights {prefix.rstrip('.')}".rstrip()
        if absent := [name for name in STORED if prefix + name not in tensors]:
            raise ValueError(f"{where}: the checkpoint lacks their {', '.join(absent)}")
        state = stored_state(tensors, prefix)
        if (state.shape, state.ticks) != (self.state.shape, self.ticks):
            raise ValueError(
                f"{where}: they are {list(state.shape)} with {state.ticks} ticks, "
                f"but the layer is {list(self.state.shape)} with {self.ticks}"
            )
        return state

    def _load_from_state_dict(  # type: ignore[override]
        self,
        tensors: Mapping[str, Tensor],
        prefix: str,
        metadata: Mapping[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        given, wanted = {key for key in tensors if key.startswith(prefix)}, {prefix + n for n in STORED}
        unexpected += sorted(given - wanted)
        if not given & wanted:
            missing += sorted(wanted)
            return
        assigning = metadata.get("assign_to_params_buffers")
        for name, tensor in self.stored_state(tensors, prefix).tensors().items():
            if assigning:
                setattr(self, name, tensor.clone(memory_format=torch.contiguous_format))
            else:
                getattr(self, name).copy_(tensor)
        if self.handle.device != self.codes.device:
            self._attach(self.handle.dtype, self.handle.requires_grad)
        self.changed()


def stored_state(tensors: Mapping[str, Tensor], prefix: str) -> State:
    """The state under a prefix of a checkpoint's names. An unsound one is refused."""
    where, layout = (
        f"cannot load the counter weights {prefix.rstrip('.')}".rstrip(),
        tensors[prefix + "layout"],
    )
    if layout.shape != (3,) or layout[0] != VERSION:
        raise ValueError(
            f"{where}: their layout is {layout.tolist()}, and this release reads version {VERSION}"
        )
    _, ticks, width = layout.tolist()
    state = State(**{name: tensors[prefix + name] for name in TENSORS}, width=width, ticks=ticks)
    if flaw := codes.flaw(state):
        raise ValueError(f"{where}: {flaw}")
    return state


def matrix_of(parameter: Tensor) -> CounterMatrix | None:
    """The counter weights whose handle this is, if it is one."""
    return vars(parameter).get("counter_matrix", _nobody)()


def _nobody() -> None:
    return None


def _hand_over(handle: Tensor) -> None:
    if (matrix := matrix_of(handle)) is None:  # the layer is gone, so there is nothing to train
        return
    if (owner := matrix.owner()) is None:
        handle.grad = None
        raise RuntimeError(
            f"counter weights ({matrix.extra_repr()}) got a gradient, but no CounterOptimizer owns them and "
            "no other optimizer can train them: create CounterOptimizer(model) before backward, "
            "or freeze the layer with requires_grad_(False)"
        )
    owner.receive(matrix)
