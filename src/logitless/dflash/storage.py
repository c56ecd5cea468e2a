"""Drafters on disk: the published checkpoint, and the packed sidecar."""

import dataclasses
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.decode.stack.packed import GROUP, PackedMatrix, pack_matrix
from logitless.dflash.config import DrafterConfig
from logitless.dflash.drafter import Drafter
from logitless.dflash.target import Target
from logitless.files import Format, Header, read_header, read_json, write_json, write_tensors, writing_folder

SIDECAR = Format("logitless-dflash-sidecar", 1)
SIDECAR_NAME = "dflash.sidecar"  # not *.safetensors, which some loaders take for a shard of the target
CONFIG_NAME, WEIGHTS_NAME = "config.json", "model.safetensors"
_BITS = {torch.int8: 8, torch.int16: 4}


class Stored(NamedTuple):
    """A drafter whose files agree with each other. Its tensors have not been read."""

    skeleton: Drafter  # on the meta device
    header: Header

    def load(self, device: torch.device | str = "cpu") -> Drafter:
        tensors = {_module_name(name): tensor for name, tensor in self.header.tensors(device).items()}
        for name, tensor in tensors.items():
            if name.endswith(".scale_bits"):
                tensors[name] = tensor.view(torch.int16)
        drafter = self.skeleton.converted(torch.device("meta"), torch.float32)
        drafter.load_state_dict(tensors, assign=True)
        return drafter.to(drafter.dtype)  # a checkpoint may mix dtypes


def open_drafter(name: str | PathLike[str]) -> Stored:
    """Check a checkpoint's folder, a repository of the Hub, a sidecar, or a target's folder with one."""
    path = Path(name).expanduser()
    if not path.exists():
        path = _downloaded(str(name))
    path = find_sidecar(path) or path
    if path.is_file() and path.name not in (CONFIG_NAME, WEIGHTS_NAME):
        return _open_sidecar(path)
    folder = path.parent if path.is_file() else path
    if not (folder / CONFIG_NAME).is_file():
        raise FileNotFoundError(f"{folder} is not a drafter: it has no {CONFIG_NAME}")
    skeleton = _skeleton(read_json(folder / CONFIG_NAME), folder / CONFIG_NAME)
    skeleton.source = str(name)
    header = read_header(folder / WEIGHTS_NAME)
    spelled = {_module_name(name): name for name in header.entries}
    wanted = {spelled.get(name, name): tensor for name, tensor in skeleton.state_dict().items()}
    try:
        header.expect(wanted, same_dtypes=False)
    except ValueError as error:
        raise ValueError(f"{error} (going by {CONFIG_NAME})") from None
    return Stored(skeleton, header)


def find_sidecar(target: str | PathLike[str]) -> Path | None:
    """The sidecar in a local target's folder, if it has one."""
    path = Path(target).expanduser() / SIDECAR_NAME
    return path if path.is_file() else None


def _open_sidecar(path: Path) -> Stored:
    header = read_header(path, SIDECAR)
    skeleton = _skeleton(header.details.get("config"), path)
    skeleton.source = str(path)
    for name, projection in skeleton.projections():
        if (codes := header.entries.get(f"{name}.codes")) and codes.dtype in _BITS:
            projection.hold(_packed_like(projection.weight, _BITS[codes.dtype], path))
    header.expect(_sidecar_tensors(skeleton))
    return Stored(skeleton, header)


def _packed_like(weight: Tensor, bits: int, path: Path) -> PackedMatrix:
    rows, width = weight.shape
    codes, groups = ((torch.int16, width // 4), width // GROUP) if bits == 4 else ((torch.int8, width), 1)
    try:
        return PackedMatrix(
            weight.new_empty(rows, codes[1], dtype=codes[0]),
            weight.new_empty(rows, groups, dtype=torch.bfloat16),
            bits,
        )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _skeleton(content: object, source: Path) -> Drafter:
    with torch.device("meta"):
        return Drafter(DrafterConfig.from_published(content, source))


def _module_name(stored: str) -> str:
    """The reference implementation's own `save_pretrained` gives the codebooks a suffix."""
    return stored.replace("_codebook.weight", "_codebook").replace(".scales", ".scale_bits")


def _sidecar_tensors(drafter: Drafter) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in drafter.state_dict().items():
        if name.endswith(".scale_bits"):
            name, tensor = name.replace(".scale_bits", ".scales"), tensor.view(torch.bfloat16)
        tensors[name] = tensor.bfloat16() if tensor.is_floating_point() else tensor
    return tensors


def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    try:
        # The config comes first, so that the name of a large model of another kind costs nothing.
        folder = Path(snapshot_download(name, allow_patterns=[CONFIG_NAME]))
        DrafterConfig.from_published(read_json(folder / CONFIG_NAME), Path(name, CONFIG_NAME))
        return Path(snapshot_download(name, allow_patterns=[CONFIG_NAME, WEIGHTS_NAME]))
    except HFValidationError:
        raise FileNotFoundError(f"{name} does not exist") from None
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"{name} is neither a path nor a drafter on the Hub: {cause}") from error


def check_destination(folder: Path) -> None:
    """A drafter's files have the same names as its target's, and must never replace those."""
    if (folder / CONFIG_NAME).exists():
        content = read_json(folder / CONFIG_NAME)
        if "num_target_layers" not in content:
            raise ValueError(f"{folder} holds a model that is not a drafter, which saving would destroy")


def save_checkpoint(drafter: Drafter, folder: Path) -> None:
    if drafter.fc.bits:
        raise ValueError("a packed drafter has no published layout: keep its sidecar, or the original")
    check_destination(folder)
    dtype = {"dtype": str(drafter.dtype).removeprefix("torch.")}
    with writing_folder(folder) as draft:
        write_json(draft / CONFIG_NAME, drafter.config.published() | dtype)
        write_tensors(draft / WEIGHTS_NAME, drafter.state_dict())


def packed(drafter: Drafter, target: Target, bits: int) -> Drafter:
    """A copy for this target whose matrices have 8 or 4 bits a weight."""
    if drafter.fc.bits:
        raise ValueError(f"{drafter.source} is packed already: start from the original drafter")
    target.check(drafter.config, drafter.source)
    for name, tensor in drafter.state_dict().items():
        if not tensor.isfinite().all():
            raise ValueError(f"{drafter.source}: {name} holds NaN or infinity")
    result = drafter.converted(drafter.device, drafter.dtype)
    result.config = dataclasses.replace(drafter.config, target_fingerprint=target.fingerprint())
    for name, projection in result.projections():
        # These are small or see the target's outliers, so four bits would save little and cost drafts.
        delicate = name == "fc" or name.endswith("_projection") or projection.weight.shape[1] % GROUP
        projection.hold(pack_matrix(projection.weight, 8 if delicate and bits == 4 else bits))
    return result


def check_replaceable(path: Path) -> None:
    """Only a sidecar may be written over, so that a slip cannot destroy weights."""
    if path.exists() and path.suffix != Path(SIDECAR_NAME).suffix:
        try:
            read_header(path, SIDECAR)
        except ValueError:
            raise ValueError(f"{path} exists and is not a sidecar, so it will not be replaced") from None


def save_sidecar(drafter: Drafter, path: Path) -> None:
    write_tensors(path, _sidecar_tensors(drafter), SIDECAR, {"config": drafter.config.published()})
