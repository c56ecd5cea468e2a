"""Reference kits: what a drafter should compute on some text, as headerless little-endian arrays."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.dflash.config import DrafterConfig
from logitless.files import Format, read_json, write_json

KIT = Format("logitless-dflash-kit", 1)
INDEX_NAME = "kit.json"
_TYPES = {"f16": "<f2", "f32": "<f4", "u32": "<u4"}


class Window(NamedTuple):
    """One text of T tokens, with n anchors. Each field is a file."""

    taps: Tensor  # [taps, T, dim]
    ids: Tensor  # [T]
    own: Tensor  # [T]: the target's greedy token after each
    starts: Tensor  # [n]: the position before each anchor
    hidden: Tensor  # [stored anchors, block size, dim]
    drafts: Tensor  # [n, block size - 1]
    plain: Tensor
    key0: Tensor  # [key heads, stored rows, head width], of layer 0
    value0: Tensor
    target: Tensor  # [stored rows, dim]: the context's features


_SUFFIXES = {"taps": "f16"} | dict.fromkeys(("hidden", "key0", "value0", "target"), "f32")


def _file(folder: Path, window: int, field: str) -> Path:
    return folder / f"w{window}.{field}.{_SUFFIXES.get(field, 'u32')}"


def write_window(folder: Path, number: int, window: Window) -> None:
    for field, tensor in window._asdict().items():
        path = _file(folder, number, field)
        values = tensor.float() if tensor.is_floating_point() else tensor
        path.write_bytes(values.cpu().numpy().astype(_TYPES[path.suffix[1:]]).tobytes())


class Kit(NamedTuple):
    """The content of `kit.json`, under its own names."""

    folder: Path
    windows: list[int]
    window: int
    hidden: int
    block: int
    layers: list[int]
    starts: int
    rows: int
    length: dict[str, int]
    target_fingerprint: str | None = None

    def write_index(self) -> None:
        content = {"format": KIT.name, "version": KIT.version} | self._asdict()
        del content["folder"]
        write_json(self.folder / INDEX_NAME, content)

    def true_length(self, number: int) -> int:
        return self.length.get(str(number), self.window)

    def anchors(self, number: int) -> int:
        return _size(_file(self.folder, number, "starts")) // 4

    def _shapes(self, number: int, heads: tuple[int, int] | None) -> dict[str, tuple[int, ...]]:
        anchors = max(self.anchors(number), self.starts)
        shapes: dict[str, tuple[int, ...]] = {
            "taps": (len(self.layers), self.window, self.hidden),
            "ids": (self.window,),
            "own": (self.window,),
            "starts": (anchors,),
            "hidden": (self.starts, self.block, self.hidden),
            "drafts": (anchors, self.block - 1),
            "plain": (anchors, self.block - 1),
        }
        return (
            shapes | dict.fromkeys(("key0", "value0"), (heads[0], self.rows, heads[1])) if heads else shapes
        )

    def check_sizes(self, heads: tuple[int, int] | None = None) -> None:
        """Only a drafter knows the number and width of the key heads."""
        for number in self.windows:
            for field, shape in self._shapes(number, heads).items():
                path = _file(self.folder, number, field)
                if (size := _size(path)) != (wanted := math.prod(shape) * int(path.suffix[2:]) // 8):
                    raise ValueError(f"{path} has {size:,} bytes, but {list(shape)} values take {wanted:,}")

    def check_drafter(self, config: DrafterConfig, source: str) -> None:
        drafters = {
            "hidden": config.hidden_size,
            "block": config.block_size,
            "layers": list(config.target_layer_ids),
        }
        for name, value in drafters.items():
            if (stored := getattr(self, name)) != value:
                raise ValueError(f"{self.folder / INDEX_NAME} has {name} {stored}, but {source} has {value}")
        self.check_sizes((config.num_key_value_heads, config.head_dim))

    def read(self, number: int, config: DrafterConfig) -> Window:
        """A window, without the features that no check uses."""
        import numpy as np

        fields = {"target": torch.empty(0, self.hidden)}
        for field, shape in self._shapes(number, (config.num_key_value_heads, config.head_dim)).items():
            path = _file(self.folder, number, field)
            values = np.fromfile(path, _TYPES[path.suffix[1:]]).reshape(shape)
            if field in ("ids", "own"):
                values[self.true_length(number) :] = 0  # padding may be anything
            limit = self.window - 1 if field == "starts" else config.vocab_size
            if values.dtype.kind == "u" and (largest := values.max(initial=0)) >= limit:
                raise ValueError(f"{path} holds {largest}, but its values must be below {limit}")
            if not np.isfinite(values).all():
                raise ValueError(f"{path} holds NaN or infinity")
            fields[field] = torch.from_numpy(values.astype("i8" if values.dtype.kind == "u" else "f4"))
        return Window(**fields)


def open_kit(path: Path) -> Kit:
    """Check a kit's index, and the sizes of its files against it. No array is read."""
    folder = path.parent if path.name == INDEX_NAME else path
    index = folder / INDEX_NAME
    if not index.is_file():
        raise FileNotFoundError(f"{folder} is not a kit: it has no {INDEX_NAME}")
    optional: dict[str, Any] = {"format": KIT.name, "version": 1, "length": {}}  # other writers omit these
    content = optional | read_json(index)
    KIT.check(index, content["format"], content["version"])

    def require(name: str, wanted: str, holds: Callable[[Any], object]) -> None:
        if name not in content:
            raise ValueError(f"{index} lacks {name}")
        if not holds(content[name]):
            raise ValueError(f"{index}: {name} must be {wanted}, not {content[name]!r}")

    def counts(values: Any, least: int, most: float = math.inf) -> bool:
        return isinstance(values, list) and all(type(n) is int and least <= n <= most for n in values)

    for name in ("windows", "layers"):
        require(name, "a list of one or more ids", lambda ids: ids and counts(ids, 0))
    for name in ("window", "hidden", "block", "starts"):
        require(name, "a positive integer", lambda count: counts([count], 1))
    window = content["window"]
    require("rows", f"an integer from 1 to {window}", lambda rows: counts([rows], 1, window))
    require(
        "length",
        f"a map from window ids to integers from 1 to {window}",
        lambda lengths: isinstance(lengths, dict) and counts([*lengths.values()], 1, window),
    )
    kit = Kit(folder, **{name: content[name] for name in Kit._fields[1:] if name in content})
    kit.check_sizes()
    return kit


def _size(path: Path) -> int:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing from the kit")
    return path.stat().st_size
