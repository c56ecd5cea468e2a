"""What `counter.convert` knows of transformers: which modules are heads, and its stacked experts.

Those are the classes marked with `use_experts_implementation`, whose attributes describe their layout.
"""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from logitless.counter.conversion import LIBRARIES, Borrowed, Ternarize
from logitless.counter.layers import CounterLinear, Experts
from logitless.counter.routing import Activation

_LAYOUT = ("has_gate", "has_bias", "is_transposed", "_apply_gate")
_DENSE_NAMES = "_dense_weight_conversions"
_CURVES = {"SiLU": "silu", "SiLUActivation": "silu"}


class TransformersExperts(Borrowed):
    def __init__(self, module: nn.Module, ternarize: Ternarize) -> None:
        weights, biases = _names(module)
        stacks = [getattr(module, name) for name in weights]
        stacks = [
            stack.detach().mT.requires_grad_(stack.requires_grad) if module.is_transposed else stack
            for stack in stacks
        ]
        # The original without its weights still knows how it gates, and is the way back.
        shell = copy.copy(module)
        shell._parameters = dict.fromkeys(module._parameters)
        up, down = map(ternarize, weights, stacks)
        Experts.__init__(self, up, down, _activation(shell), *(getattr(module, name) for name in biases))
        self._shell = (shell,)  # in a tuple, to stay out of the module tree

    def original(self) -> nn.Module:
        module = copy.copy(*self._shell)
        module._parameters, (weights, biases) = dict(module._parameters), _names(module)
        for name, matrix in zip(weights, (self.up, self.down), strict=True):
            dense = matrix.dense().mT.contiguous() if module.is_transposed else matrix.dense()
            setattr(module, name, nn.Parameter(dense, matrix.handle.requires_grad))
        for name, bias in zip(biases, (self.up_bias, self.down_bias), strict=False):
            setattr(module, name, bias)
        return module


def _names(module: nn.Module) -> tuple[list[str], list[str]]:
    weights = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return weights, [f"{name}_bias" for name in weights if module.has_bias]


def _activation(module: nn.Module) -> Activation:
    """A name where the fused kernel computes the same, and otherwise the module's own function."""
    own = getattr(module, "_apply_gate" if module.has_gate else "act_fn")
    if getattr(own, "__name__", "") == "_default_apply_gate":
        return _CURVES.get(type(module.act_fn).__name__, own)
    return own


def _stacked(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in _LAYOUT)


def _misfit(layer: nn.Module, prefix: str) -> str:
    return prefix + ("weight" if isinstance(layer, CounterLinear) else "down_proj")


def _add_misfit(layer: nn.Module, tensors: dict[str, Tensor], prefix: str, _: object) -> None:
    """`from_pretrained` fills a missing weight with noise, but refuses one of the wrong shape."""
    tensors[_misfit(layer, prefix)] = torch.zeros(1, dtype=torch.uint8, device="cpu")


def _drop_misfit(layer: nn.Module, tensors: dict[str, Tensor], prefix: str, *_: object) -> None:
    tensors.pop(_misfit(layer, prefix), None)


class _Transformers:
    def heads(self, model: nn.Module) -> Iterable[nn.Module]:
        """Whatever a model for a task adds to its base model."""
        for module in model.modules():
            if hasattr(module, "base_model_prefix") and (base := module.base_model) is not module:
                yield from (child for child in module.children() if child is not base)
            if hasattr(module, "base_model_prefix") and (head := module.get_output_embeddings()) is not None:  # type: ignore[operator]
                yield head

    def obstacle(self, module: nn.Module) -> str | None:
        if not _stacked(module):
            return None
        weights, biases = _names(module)
        if module.state_dict().keys() != {*weights, *biases} or getattr(
            module, "has_post_expert_norm", False
        ):
            return "experts with more than two projections"
        if getattr(module, "_is_expert_parallel", False):
            return "sharded"
        return None

    def convert(self, module: nn.Module, ternarize: Ternarize) -> nn.Module | None:
        return TransformersExperts(module, ternarize) if _stacked(module) else None

    def adjust(self, model: nn.Module, counters: bool) -> None:
        """Saving renames tensors to a family's published names, which `Trainer` then fails to resume from."""
        wholes = [module for module in model.modules() if hasattr(module, "base_model_prefix")]
        for layer in {layer for whole in wholes for layer in whole.modules()}:
            if isinstance(layer, CounterLinear | TransformersExperts) and not layer._state_dict_hooks:
                layer.register_state_dict_post_hook(_add_misfit)
                layer.register_load_state_dict_pre_hook(_drop_misfit)
        for own in map(vars, wholes):
            if counters:
                own.setdefault(_DENSE_NAMES, own.get("_weight_conversions"))
                own["_weight_conversions"] = []
            elif _DENSE_NAMES in own:
                own["_weight_conversions"] = own.pop(_DENSE_NAMES)


LIBRARIES.append(_Transformers())
