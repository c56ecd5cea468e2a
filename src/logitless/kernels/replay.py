"""Planning a function's launches once for each signature, and then only filling in addresses.

Unlike a CUDA graph, a plan holds no memory: each call allocates its results and one block of scratch, on the
caller's stream. So threads, streams and graph capture need no care.
"""

from collections.abc import Callable
from functools import wraps
from itertools import accumulate
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from logitless.kernels import launch
from logitless.kernels.tiles import round_up

_F = TypeVar("_F", bound=Callable[..., Any])
_KEPT_PLANS = 1024
_ALIGNMENT = 512
_PLAIN = {int, float, bool, type(None)}  # quicker to recognize than a tensor is to rule out


class _Slot(NamedTuple):
    """Stands for a number that changes from call to call."""

    place: int
    example: float


def replayed(function: _F) -> _F:
    """Decorate a function that only allocates, makes views and launches kernels.

    Its arguments are tensors, hashable values, and named tuples of any of those; it may use no other tensor.
    The numbers in the first may change without a new plan: it may only hand those to kernels, as floats or
    unspecialized `tl.int64`. Its result is built likewise, from its arguments and new, contiguous tensors.
    """
    plans: dict[tuple[Any, ...], _Plan | None] = {}

    @wraps(function)
    def call(varying: Any, *fixed: Any) -> Any:
        key: list[Any] = []
        values: list[Any] = []
        given: list[Tensor] = []
        _read(varying if isinstance(varying, tuple) else (varying,), True, key, values, given)
        _read(fixed, False, key, values, given)
        device = given[-1].get_device()
        if launch.diverted.get() is not None or not _compiles(device):
            return function(varying, *fixed)
        signature = (device, *key)
        if (plan := plans.get(signature)) is None:
            if signature not in plans:  # shapes that never repeat should not pay for plans
                if len(plans) >= _KEPT_PLANS:
                    plans.clear()
                plans[signature] = None
                with torch.cuda.device(device):
                    return function(varying, *fixed)
            plan = plans[signature] = _Plan(function, varying, fixed)
        return plan.run(values, given, device)

    return cast(_F, call)


def _read(items: Any, varying: bool, key: list[Any], values: list[Any], given: list[Tensor]) -> None:
    for x in items:
        if type(x) not in _PLAIN:
            if isinstance(x, Tensor):
                address = x.data_ptr()
                key += x.dtype, x.shape, x.stride(), address & 15
                values.append(address)
                given.append(x)
                continue
            if hasattr(x, "_make"):
                key.append(type(x))
                _read(x, varying, key, values, given)
                continue
        if varying:
            key.append(type(x))
            values.append(x)
        else:
            key.append(x)


def _compiles(device: int) -> bool:
    return device >= 0


class _Plan:
    """Launches pick their arguments from a table.

    It holds the call's values, the addresses of the results and the scratch, the stream, addresses within any
    of those, and descriptors. The constants come last, and are counted from the end.
    """

    def __init__(self, function: Callable[..., Any], varying: Any, fixed: tuple[Any, ...]) -> None:
        values: list[Any] = []
        arguments = [_stand_in(varying, True, values), *(_stand_in(x, False, values) for x in fixed)]
        launches: list[tuple[Any, ...]] = []
        with launch.diverting(lambda *launched: launches.append(launched)):
            result = function(*arguments)
        tensors = [x for x in values if x is not None]
        given = len(tensors)
        self.result = _builder(result, tensors)
        self.outputs = [(tuple(x.shape), x.dtype) for x in tensors[given:]]
        values += tensors[given:]
        # Each storage's place in the table, and how far past that address it begins.
        homes = {x.untyped_storage(): (place, -_offset(x)) for place, x in enumerate(values) if x is not None}
        used = [getattr(x, "base", x) for _, _, passed, _ in launches for x in passed]
        used = [x for x in used if isinstance(x, Tensor)]
        scratch = dict.fromkeys(x.untyped_storage() for x in used if x.untyped_storage() not in homes)
        *starts, self.scratch_bytes = 0, *accumulate(round_up(x.nbytes(), _ALIGNMENT) for x in scratch)
        homes |= {storage: (len(values), start) for storage, start in zip(scratch, starts, strict=True)}

        def address(x: Tensor) -> tuple[int, int]:
            place, start = homes[x.untyped_storage()]
            return place, start + _offset(x)

        stream = len(values) + 1
        self.offsets = [own for own in dict.fromkeys(map(address, used)) if own[1]]
        places = {(place, 0): place for place in range(stream)}
        places |= {own: stream + 1 + index for index, own in enumerate(self.offsets)}
        self.descriptors: list[tuple[int, type, dict[str, Any]]] = []
        self.constants: list[Any] = []

        def constant(x: Any) -> int:
            self.constants.append(x)
            return -len(self.constants)

        def place_of(x: Any) -> int:
            if isinstance(x, _Slot):
                return x.place
            if isinstance(x, Tensor):
                return places[address(x)]
            if hasattr(x, "base"):
                self.descriptors.append((places[address(x.base)], type(x), vars(x) | {"base": None}))
                return stream + len(self.offsets) + len(self.descriptors)
            return constant(x)

        self.launches = []
        for kernel, grid, passed, keywords in launches:
            examples = tuple(x.example if isinstance(x, _Slot) else x for x in passed)
            run, before, after, _ = kernel.build(grid, examples, keywords)
            picked = *map(constant, grid), stream, *map(constant, before), *map(place_of, passed)
            self.launches.append((run, itemgetter(*picked, *map(constant, after))))
        self.constants.reverse()

    def run(self, table: list[Any], given: list[Tensor], device: int) -> Any:
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.run(table, given, device)
        new = given[-1].new_empty
        outputs = [new(size=shape, dtype=dtype) for shape, dtype in self.outputs]
        scratch = new(self.scratch_bytes, dtype=torch.uint8)
        table += [x.data_ptr() for x in outputs]
        table += scratch.data_ptr(), launch.stream_getter()(device)
        table += [table[place] + offset for place, offset in self.offsets]
        for place, kind, fields in self.descriptors:
            descriptor: Any = object.__new__(kind)
            vars(descriptor).update(fields, base=SimpleNamespace(data_ptr=table[place].__index__))
            table.append(descriptor)
        table += self.constants
        for run, picked in self.launches:
            run(*picked(table))
        return self.result(given + outputs)


def _stand_in(argument: Any, varying: bool, values: list[Tensor | None]) -> Any:
    """Notes what takes a place in the table. Tensors get storages of their own, as they may overlap."""
    if hasattr(argument, "_make"):
        return argument._make(_stand_in(x, varying, values) for x in argument)
    if isinstance(argument, Tensor):
        layout = argument.storage_offset(), argument.shape, argument.stride()
        values.append(argument.new_empty(0).set_(argument.untyped_storage()[:], *layout))
        return values[-1]
    if not varying:
        return argument
    values.append(None)
    return _Slot(len(values) - 1, argument)


def _builder(result: Any, tensors: list[Tensor]) -> Callable[[list[Tensor]], Any]:
    """Makes the like of `result` from another call's `tensors`, to which this adds the new ones."""
    if hasattr(result, "_make"):
        make, parts = result._make, [_builder(x, tensors) for x in result]
        return lambda own: make([part(own) for part in parts])
    if not isinstance(result, Tensor):
        return lambda _: result
    if not any(x is result for x in tensors):
        assert result._base is None, "a replayed function returned a view"
        tensors.append(result)
    return itemgetter(next(place for place, x in enumerate(tensors) if x is result))


def _offset(x: Tensor) -> int:
    return x.data_ptr() - x.untyped_storage().data_ptr()
