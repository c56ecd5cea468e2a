"""A model with counter layers, and its optimizer, in one safetensors file."""

import os
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from logitless.counter.matrix import STORED, CounterMatrix, stored_state
from logitless.files import Format, Header, read_header, write_tensors

FORMAT = Format("logitless-counter", 1)
_PLAIN = (str, int, float, type(None))


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write the whole file or nothing. `extra` holds plain data and tensors, such as a scheduler's state."""
    tensors, aliases = model.state_dict(), _aliases(model)
    tensors = {f"model.{name}": tensor for name, tensor in tensors.items() if name not in aliases}
    details: dict[str, Any] = {"extra": _to_json(extra or {}, tensors, "extra")}
    if optimizer is not None:
        saved = optimizer.state_dict()
        for index, state in saved["state"].items():
            tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in state.items()}
        details["groups"] = [
            {name: value.item() if isinstance(value, Tensor) else value for name, value in group.items()}
            for group in saved["param_groups"]
        ]
    write_tensors(Path(path), tensors, FORMAT, details)


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> dict[str, Any]:
    """Restore what `save` wrote, and return its `extra`. Nothing changes unless everything fits."""
    header, aliases = read_header(Path(path), FORMAT), _aliases(model)
    own = header._replace(entries=_under("model.", header.entries))
    own.expect({name: x for name, x in model.state_dict().items() if name not in aliases}, same_dtypes=False)
    tensors = header.tensors()
    extra = _from_json(header.details.get("extra", {}), tensors)
    weights = _under("model.", tensors)
    weights |= {alias: weights[name] for alias, name in aliases.items()}
    for name, module in model.named_modules():
        if isinstance(module, CounterMatrix):
            module.stored_state(weights, f"{name}." if name else "")
    if optimizer is not None:
        optimizer.load_state_dict(_optimizer_state(header, _under("optimizer.", tensors), optimizer))
    model.load_state_dict(weights)
    return extra


def holds_counters(header: Header) -> bool:
    """Whether a file is a counter checkpoint, or any other safetensors of a model with counter layers."""
    return header.format == FORMAT.name or bool(_prefixes(header))


def describe(header: Header) -> dict[str, str | int | float]:
    """A summary for `logitless inspect`. It reads and checks the counter weights, one tensor at a time."""
    from safetensors import safe_open

    if header.format == FORMAT.name:
        FORMAT.check(header.path, header.format, header.version)
    prefixes, weights, size, ticks = _prefixes(header), 0, 0, set()
    with safe_open(header.path, "pt") as file:
        for prefix in prefixes:
            state = stored_state({prefix + name: file.get_tensor(prefix + name) for name in STORED}, prefix)
            weights, size = (
                weights + prod(state.shape),
                size + sum(x.nbytes for x in state.tensors().values()),
            )
            ticks.add(state.ticks)
    others = header.entries.keys() - {prefix + name for prefix in prefixes for name in STORED}
    dense = [header.entries[name] for name in others if not name.startswith(("optimizer.", "extra."))]
    return {
        "counter tensors": len(prefixes),
        "counter weights": weights,
        "bytes a counter weight": round(size / max(weights, 1), 3),
        "ticks": ", ".join(map(str, sorted(ticks))),
        "dense weights": sum(prod(shape) for shape, dtype in dense if dtype and dtype.is_floating_point),
        "optimizer": "included" if "groups" in header.details else "not included",
    }


def _to_json(value: Any, tensors: dict[str, Tensor], where: str) -> Any:
    """Tensors move into `tensors`. A mapping whose keys JSON would change becomes a list of pairs."""
    if isinstance(value, Tensor):
        tensors[name := f"extra.{len(tensors)}"] = value.detach().clone()
        return {"$tensor": name}
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, _PLAIN)]:
            raise TypeError(f"{where} has the key {odd[0]!r}, which cannot be stored")
        items = {key: _to_json(item, tensors, f"{where}[{key!r}]") for key, item in value.items()}
        plain = all(isinstance(key, str) and not key.startswith("$") for key in items)
        return items if plain else {"$pairs": list(items.items())}
    if isinstance(value, list | tuple):
        return [_to_json(item, tensors, f"{where}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, _PLAIN):
        raise TypeError(f"{where} is a {type(value).__name__}, which cannot be stored")
    return value


def _from_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, dict):
        if "$tensor" in value:
            return tensors[value["$tensor"]]
        return {key: _from_json(item, tensors) for key, item in value.get("$pairs", value.items())}
    return [_from_json(item, tensors) for item in value] if isinstance(value, list) else value


def _prefixes(header: Header) -> list[str]:
    candidates = [name.removesuffix("layout") for name in header.entries if name.endswith("layout")]
    return [prefix for prefix in candidates if all(prefix + name in header.entries for name in STORED)]


def _under(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}


def _aliases(model: nn.Module) -> dict[str, str]:
    """The later names of tied tensors, each with its first name."""
    first: dict[int, str] = {}
    tensors = model.state_dict(keep_vars=True)
    names = {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}
    return {alias: name for alias, name in names.items() if alias != name}


def _optimizer_state(
    header: Header, tensors: dict[str, Tensor], optimizer: torch.optim.Optimizer
) -> dict[str, Any]:
    groups, present = header.details.get("groups"), optimizer.state_dict()["param_groups"]
    if groups is None:
        raise ValueError(f"{header.path} was saved without an optimizer")
    kinds = [[(group.get("params"), group.get("counter")) for group in side] for side in (groups, present)]
    if kinds[0] != kinds[1]:
        raise ValueError(f"{header.path} was saved from an optimizer with other groups of parameters")
    state = {}
    for index, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        if own := _under(f"{index}.", tensors):
            state[index] = own
        if any(tensor.ndim and tensor.shape != parameter.shape for tensor in own.values()):
            raise ValueError(f"{header.path}: the optimizer's state for parameter {index} has another shape")
    for saved, group in zip(groups, present, strict=True):
        for name in saved.keys() & group.keys():  # JSON has neither tensors nor tuples
            if isinstance(group[name], Tensor):
                saved[name] = torch.full_like(group[name], saved[name])
            elif isinstance(group[name], tuple):
                saved[name] = tuple(saved[name])
    return {"state": state, "param_groups": groups}
