"""Describe a drafter, a sidecar, a kit or a checkpoint, and check its layout."""

import argparse
import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from logitless.counter import checkpoint as counters
from logitless.dflash.kit import INDEX_NAME, KIT, Kit, open_kit
from logitless.dflash.storage import CONFIG_NAME, SIDECAR, WEIGHTS_NAME, Stored, find_sidecar, open_drafter
from logitless.dflash.training import STATE_NAME, TRAINING, progress_of
from logitless.files import Header, read_header


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a file, a folder, or a drafter's Hub name")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    facts = _described(args.path)
    if args.json:
        print(json.dumps(facts, indent=2))
        return 0
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:<{width}}  {', '.join(map(str, value)) if isinstance(value, list | tuple) else value}")
    return 0


def _described(name: str) -> dict[str, Any]:
    path = Path(name)
    if path.name == INDEX_NAME or (path / INDEX_NAME).is_file():
        return _kit(open_kit(path))
    if (path / STATE_NAME).is_file():
        path /= STATE_NAME
    if (path / WEIGHTS_NAME).is_file() and not find_sidecar(path):
        path /= WEIGHTS_NAME
    if path.is_file() and path.name != CONFIG_NAME:
        header = read_header(path)
        if header.format == TRAINING.name:
            return _training(header)
        if counters.holds_counters(header):
            return {"kind": "counter checkpoint"} | counters.describe(header)
        if header.format != SIDECAR.name and path.name != WEIGHTS_NAME:
            raise ValueError(f"{path} is safetensors, but not one of logitless's formats")
    return _drafter(open_drafter(name))


def _drafter(stored: Stored) -> dict[str, Any]:
    drafter, header = stored
    packed = sorted({projection.bits for _, projection in drafter.projections() if projection.bits})
    dtypes = sorted({str(entry.dtype).removeprefix("torch.") for entry in header.entries.values()})
    counts = [p.numel() for p in drafter.parameters()]
    counts += [math.prod(p.matrix.shape) for _, p in drafter.projections() if p.bits]
    return {
        "kind": f"DFlash{' 2' * (drafter.config.version == 2)} {'sidecar' if packed else 'drafter'}",
        **({"format version": SIDECAR.version, "bits": packed[0]} if packed else {"dtype": dtypes}),
        "file": str(header.path),
        "bytes": header.path.stat().st_size,
        "parameters": sum(counts),
        **{name: value for name, value in asdict(drafter.config).items() if value is not None},
    }


def _kit(kit: Kit) -> dict[str, Any]:
    return {
        "kind": "DFlash reference kit",
        "format version": KIT.version,
        "windows": len(kit.windows),
        "tokens": sum(map(kit.true_length, kit.windows)),
        "anchors": sum(map(kit.anchors, kit.windows)),
        "stored anchors a window": kit.starts,
        "stored context rows": kit.rows,
        "hidden_size": kit.hidden,
        "block_size": kit.block,
        "target_layer_ids": kit.layers,
        "target_fingerprint": kit.target_fingerprint or "not recorded",
    }


def _training(header: Header) -> dict[str, Any]:
    step, settings = progress_of(header)
    facts = {"kind": "unfinished DFlash training", "format version": TRAINING.version, "step": step}
    return facts | {name: value for name, value in settings.items() if value is not None}
