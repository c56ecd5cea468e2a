"""Stored files: written whole or not at all, and checked before anything large is allocated."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@contextmanager
def writing_folder(folder: Path) -> Iterator[Path]:
    """An empty folder whose files move into `folder` once all are complete. Its other files stay."""
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder))
    try:
        yield draft
        files = sorted(draft.iterdir())
        for file in files:
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        for file in files:
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(draft)
        if created and not any(folder.iterdir()):
            folder.rmdir()


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` once the block ends without an error."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder, not a file")
    with writing_folder(path.parent) as draft:
        yield draft / path.name


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(found).__name__}")
    return found


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with writing(path) as draft:
        draft.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


class Format(NamedTuple):
    name: str
    version: int

    def check(self, path: Path, name: object, version: object) -> None:
        """Refuse a file that calls itself something else, or that a later release wrote."""
        if name != self.name:
            raise ValueError(f"{path} is not a {self.name} file: its format is {name or 'not stated'}")
        if str(version) != str(self.version):
            raise ValueError(f"{path} is version {version} of {name}; this release reads {self.version}")


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None if it is none that we store


class Header(NamedTuple):
    """What a safetensors file says of itself."""

    path: Path
    format: str | None
    version: str | None
    details: dict[str, Any]
    entries: dict[str, Entry]

    def expect(self, wanted: Mapping[str, Tensor], *, same_dtypes: bool = True) -> None:
        """Refuse tensors other than `wanted`, which may be on the meta device.

        Without `same_dtypes`, any floating-point type stands for any other.
        """
        for fault, names in (
            ("lacks", wanted.keys() - self.entries),
            ("has unknown", self.entries.keys() - wanted),
        ):
            if names:
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                raise ValueError(f"{self.path} {fault} tensors: {', '.join(sorted(names)[:3])}{more}")
        for name, (shape, dtype) in self.entries.items():
            like = wanted[name]
            if shape != like.shape:
                raise ValueError(f"{self.path}: {name} is {list(shape)} but should be {list(like.shape)}")
            floating = dtype is not None and dtype.is_floating_point and like.is_floating_point()
            if dtype != like.dtype and (same_dtypes or not floating):
                raise ValueError(f"{self.path}: {name} is {dtype or 'of an unknown type'}, not {like.dtype}")

    def tensors(self, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        from safetensors import safe_open

        with safe_open(self.path, "pt") as file:
            # Copied, because a mapped tensor would follow later changes to the file.
            return {name: file.get_tensor(name).to(device, copy=True) for name in self.entries}


def read_header(path: Path, expected: Format | None = None) -> Header:
    """The header alone. A file whose size disagrees with it is refused."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            entries = {n: Entry(tuple(s.get_shape()), _DTYPES.get(s.get_dtype())) for n, s in slices.items()}
        details = dict(json.loads(metadata.get("details", "{}")))
    except (SafetensorError, ValueError, TypeError) as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file ({error})") from error
    header = Header(path, metadata.get("format"), metadata.get("version"), details, entries)
    if expected:
        expected.check(path, header.format, header.version)
    return header


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    format: Format | None = None,
    details: Mapping[str, Any] | None = None,
) -> None:
    """Write safetensors. `details` is stored as JSON. Without a `format` the file is a plain checkpoint."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    metadata = {"format": format.name, "version": str(format.version)} if format else {"format": "pt"}
    if details:
        metadata["details"] = json.dumps(details)
    with writing(path) as draft:
        draft.touch()
        usual_mode = draft.stat().st_mode  # safetensors makes its files private
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        draft.chmod(usual_mode)
