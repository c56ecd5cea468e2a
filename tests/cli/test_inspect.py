"""`logitless inspect` on each stored format."""

import json
from pathlib import Path

import pytest
import torch
from drafters import random_drafter

from logitless.cli import main
from logitless.files import Header, write_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def no_reading(monkeypatch):
    monkeypatch.setattr(Header, "tensors", lambda *_: pytest.fail("tensors were read"))


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("dflash/dflash.sidecar", {"kind": "DFlash 2 sidecar", "bits": 4, "format version": 1}),
        ("dflash/kit", {"kind": "DFlash reference kit", "anchors": 3, "target_layer_ids": [0]}),
        ("dflash/training.state", {"kind": "unfinished DFlash training", "step": 2, "steps": 4}),
        ("counter.safetensors", {"kind": "counter checkpoint"}),
    ],
)
def test_our_formats(name, facts, capsys):
    assert main(["inspect", str(FIXTURES / name), "--json"]) == 0
    assert facts.items() <= json.loads(capsys.readouterr().out).items()


def test_a_published_drafter(tmp_path, capsys):
    (drafter := random_drafter()).save_pretrained(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 0
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    count = sum(parameter.numel() for parameter in drafter.parameters())
    assert {"kind DFlash drafter", f"parameters {count}", "target_layer_ids 0, 2", "dtype float32"} <= lines


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "has no config.json"),
        ("a", "not one of"),
        ("b", "not a safetensors file"),
        ("c", "does not exist"),
    ],
)
def test_anything_else_is_named(tmp_path, capsys, name, message):
    write_tensors(tmp_path / "a", {"x": torch.ones(1)})
    (tmp_path / "b").write_text("words")
    assert main(["inspect", str(tmp_path / name)]) == 2
    printed = capsys.readouterr().err
    assert message in printed and str(tmp_path / name) in printed
