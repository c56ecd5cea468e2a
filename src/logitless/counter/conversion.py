"""Dense layers to counter layers, and back."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from itertools import chain
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from logitless.counter import codes
from logitless.counter.codes import MAX_TICKS
from logitless.counter.layers import CounterExperts, CounterLinear, DenseMatrix, Experts
from logitless.counter.matrix import CounterMatrix
from logitless.head import is_dtensor

Ternarize = Callable[[str, Tensor], CounterMatrix]
_HEADS = {"head", "lm_head", "classifier", "score"}


class Library(Protocol):
    """What an integration knows about another library's models."""

    def heads(self, model: nn.Module) -> Iterable[nn.Module]: ...

    def obstacle(self, module: nn.Module) -> str | None:
        """Why this module, which holds the library's experts, cannot be converted."""

    def convert(self, module: nn.Module, ternarize: Ternarize) -> nn.Module | None:
        """A replacement if the module holds the library's experts. `ternarize` takes a name and weights."""

    def adjust(self, model: nn.Module, counters: bool) -> None:
        """Called when a model has got counter layers, or has lost them."""


LIBRARIES: list[Library] = []  # the integrations add themselves


class Converted(NamedTuple):
    shape: tuple[int, ...]
    error: float  # of the visible weights, relative to the dense ones in Frobenius norm
    bytes_before: int
    bytes_after: int  # with the optimizer's state


class Conversion(NamedTuple):
    converted: dict[str, Converted]
    kept: dict[str, str]  # the layers that stay dense, and why

    def __str__(self) -> str:
        _, errors, before, after = zip(*self.converted.values(), strict=True)
        lines = [
            f"converted {len(errors)} weight tensors: {sum(before):,} bytes became {sum(after):,}",
            f"relative error of their weights: {min(errors):.0%} to {max(errors):.0%}",
        ]
        for reason, count in Counter(self.kept.values()).items():
            first = next(name for name, why in self.kept.items() if why == reason)
            lines.append(f"kept dense, {reason}: {first}" + f" and {count - 1} more" * (count > 1))
        return "\n".join(lines)


def convert(
    model: nn.Module, *, skip: Iterable[str] = (), ticks: int = MAX_TICKS, seed: int = 0
) -> Conversion:
    """Replace a model's linear layers and stacked experts in place, or change nothing if that fails.

    Heads, embeddings and routers stay dense, and so do the modules that the patterns in `skip` name.
    """
    codes.check_ticks(ticks)
    reasons, converted, replacements = _Reasons(model, [skip] if isinstance(skip, str) else skip), {}, {}
    kept = {}
    for name, module in model.named_modules():

        def ternarize(part: str, dense: Tensor, name: str = name) -> CounterMatrix:
            full = f"{name}.{part}"
            state = codes.blank(
                tuple(dense.shape), ticks, zlib.crc32(f"{seed} {full}".encode()), dense.device
            )
            error = codes.ternarize(state, dense)
            if not error < float("inf"):
                raise ValueError(f"{full} holds weights that are not finite")
            after = sum(tensor.nbytes for tensor in state.tensors().values())
            converted[full] = Converted(state.shape, error, dense.nbytes, after)
            return CounterMatrix(state, dense.dtype).requires_grad_(dense.requires_grad)

        if not _holds_matrices(module):
            continue
        if reason := reasons.to_keep(name, module):
            kept[name] = reason
        elif (replacement := _replacement(module, ternarize)) is not None:
            replacements[module] = replacement
        else:
            kept[name] = f"a {type(module).__name__}"
    if not replacements:
        why = "".join(f"; {name or 'the model'} is {reason}" for name, reason in list(kept.items())[:3])
        raise ValueError(f"the model has no layer to convert{why}")
    _replace(model, replacements, counters=True)
    return Conversion(converted, kept)


def to_dense(model: nn.Module) -> nn.Module:
    """Give every counter layer dense weights that compute the same. Counters and moments are dropped.

    The model is changed in place and returned. If it is itself a counter layer, a new module is returned.
    """
    replacements: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        if isinstance(module, CounterLinear):
            linear = replacements[module] = nn.Linear(module.in_features, module.out_features, device="meta")
            linear.weight, linear.bias = dense_matrix(module.matrix).weight, module.bias  # type: ignore[assignment]
        elif isinstance(module, Borrowed):
            replacements[module] = module.original()
        elif isinstance(module, CounterExperts):
            stacks = dense_matrix(module.up), dense_matrix(module.down)
            replacements[module] = Experts(*stacks, module.activation, module.up_bias, module.down_bias)
    _replace(model, replacements, counters=False)
    return replacements.get(model, model)


class Borrowed(CounterExperts):
    """Counter experts that stand in for another library's module."""

    def original(self) -> nn.Module:
        """That module again, with the current weights."""
        raise NotImplementedError


def dense_matrix(matrix: CounterMatrix) -> DenseMatrix:
    return DenseMatrix(matrix.dense(), matrix.handle.requires_grad)


def _holds_matrices(module: nn.Module) -> bool:
    if isinstance(module, CounterMatrix | DenseMatrix | CounterExperts):
        return False
    return isinstance(module, Experts) or any(p.ndim > 1 for p in module.parameters(recurse=False))


def _replacement(module: nn.Module, ternarize: Ternarize) -> nn.Module | None:
    if type(module) is nn.Linear:
        linear = CounterLinear.__new__(CounterLinear)
        linear.assemble(ternarize("weight", module.weight), module.bias)
        return linear
    if type(module) is Experts:
        experts, stacks = CounterExperts.__new__(CounterExperts), module.named_children()
        up, down = (ternarize(name, stack.weight) for name, stack in stacks if isinstance(stack, DenseMatrix))
        Experts.__init__(experts, up, down, module.activation, module.up_bias, module.down_bias)
        return experts
    found = (library.convert(module, ternarize) for library in LIBRARIES)
    return next((replacement for replacement in found if replacement is not None), None)


def _replace(model: nn.Module, replacements: dict[nn.Module, nn.Module], counters: bool) -> None:
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            replacements[module].train(module.training)
            if name:
                model.set_submodule(name, replacements[module])
    for library in LIBRARIES:
        library.adjust(model, counters)


class _Reasons:
    """Why a module of a model stays dense."""

    def __init__(self, model: nn.Module, skip: Iterable[str]) -> None:
        self.model, self.skipped = model, set[nn.Module]()
        named = list(model.named_modules(remove_duplicate=False))
        for pattern in skip:
            found = [
                m for name, m in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
            ]
            if not found:
                raise ValueError(f"skip names {pattern!r}, which matches no module")
            self.skipped.update(*(module.modules() for module in found))
        self.heads = {m for library in LIBRARIES for head in library.heads(model) for m in head.modules()}
        self.vocabularies = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
        self.last_linear = [None, *(m for m in model.modules() if isinstance(m, nn.Linear))][-1]
        self.holders = Counter(chain.from_iterable(m.parameters(recurse=False) for m in model.modules()))

    def to_keep(self, name: str, module: nn.Module) -> str | None:
        parts, weights = name.split("."), [p for p in module.parameters() if p.ndim > 1]
        predicts = module is self.last_linear and len(weights[0]) in self.vocabularies
        hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
        reasons = {
            "named in skip": module in self.skipped,
            "an embedding": isinstance(module, nn.Embedding),
            "a router": any(self._routes(parts[:depth], part) for depth, part in enumerate(parts)),
            "a head": module in self.heads or predicts or not _HEADS.isdisjoint(parts),
            "the model itself, which cannot be replaced in place": not name,
            "tied to another module": any(self.holders[p] > 1 for p in weights),
            "sharded": any(map(is_dtensor, weights)),
            "without values, on the meta device": any(p.is_meta for p in weights),
            "not floating point": any(not p.is_floating_point() or p.itemsize < 2 for p in weights),
        }
        own = (reason for reason, applies in reasons.items() if applies)
        hooked = ["hooked, and the hooks would be lost"] * (any(hooks) or "forward" in vars(module))
        return next(
            chain(own, filter(None, (library.obstacle(module) for library in LIBRARIES)), hooked), None
        )

    def _routes(self, parent: list[str], name: str) -> bool:
        """A gate is a router only beside experts: elsewhere it is half of a gated unit."""
        siblings = dict(self.model.get_submodule(".".join(parent)).named_children())
        return "router" in name or (
            name.endswith(("gate", "gating")) and any("expert" in x for x in siblings)
        )
