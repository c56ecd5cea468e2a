"""A forward pass on a few tokens that shows what follows the head, and leaves no trace."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from logitless.integrations.fused_call import FusedCall
from logitless.integrations.report import Report
from logitless.integrations.sharding import sharding_scheme
from logitless.integrations.tail import Tail
from logitless.integrations.targets import Targets

_TOKENS = [[5, 6, 7, 8]]


class TrialError(Exception):
    """The model cannot run on text alone, or not where it is now."""


class _TrialCall(FusedCall):
    def compute_loss(self, targets: Targets, tail: Tail) -> Tensor:
        return torch.zeros((), device=self.head.weight.device)  # the value is unused, so compile no kernel


def run_trial(model: Any, forward: Callable[..., Any]) -> FusedCall:
    """Observe `forward`, the model's stock forward, on a few tokens."""
    if any(sharding_scheme(module) for module in model.modules()):
        raise TrialError("parts of it are sharded")
    device = model.device
    tokens = torch.tensor(_TOKENS, device=device) % len(model.get_output_embeddings().weight)
    call = _TrialCall(model, Targets.from_arguments(tokens), None, Report(type(model).__name__))
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    with (
        _attributes_restored(model),
        torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cpu"),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        _ReadOnly(model),
    ):
        for module in model.modules():
            module.training = False  # not `eval()`, which some adapters take as the sign to merge
        call.start()
        try:
            forward(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            raise TrialError(f"{type(error).__name__}: {first_line}") from error
        finally:
            call.stop()
    if not call.obstacle and call.projection and call.projection.needed_for:
        call.obstacle = f"the model applies `{call.projection.needed_for}` to its logits beside the loss"
    return call


@contextmanager
def _attributes_restored(model: nn.Module) -> Iterator[None]:
    """Forward passes cache things on modules: rotary tables, position offsets, recording hooks."""
    namespaces = [vars(module) for module in model.modules()]
    registries = [
        value
        for namespace in namespaces
        for value in namespace.values()
        if type(value) in (dict, OrderedDict)
    ]
    saved = [(mapping, dict(mapping)) for mapping in namespaces + registries]
    try:
        yield
    finally:
        for mapping, contents in saved:
            mapping.clear()
            mapping.update(contents)


class _ReadOnly(TorchDispatchMode):
    """Drops writes to the model's tensors. RWKV, for one, rescales its weights in its forward pass."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        tensors = chain(model.parameters(), model.buffers())
        self._protected = {_storage_id(tensor) for tensor in tensors} - {None}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        in_place = isinstance(op, torch._ops.OpOverload) and op.overloadpacket.__name__.endswith("_")
        if in_place and isinstance(args[0], Tensor) and _storage_id(args[0]) in self._protected:
            return args[0]
        return op(*args, **(kwargs or {}))


def _storage_id(tensor: Tensor) -> int | None:
    if tensor.layout is not torch.strided:
        return None
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]
