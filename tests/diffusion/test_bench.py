"""`logitless bench denoise`, and the manual's example."""

import json
import re

import pytest
import torch
from machine import DEVICE

from logitless.bench import denoising
from logitless.cli import main

pytest.importorskip("transformers")


def bench(*arguments):
    usual = ["--flat", "--shape", "8x16x200", "--seconds", "0", "--peers", "transformers"]
    return main(["bench", "denoise", "--device", DEVICE.type, *usual, *arguments])


def test_every_source_is_timed_beside_its_peer(capsys):
    assert (
        bench("--json", "--softcap", "30", "--temperature", "0.5", "--from", "hidden", "logits", "generate")
        == 0
    )
    results = json.loads(capsys.readouterr().out)["results"]
    assert [
        [row["name"] for row in case["rows"] if not re.search("graph|8 bits", row["name"])]
        for case in results
    ] == [
        ["denoise, packed", "denoise, dense", "two bare products", "transformers"],
        ["sample with stats", "reading the logits once", "transformers"],
        ["patched", "patched, bitwise", "transformers"],
    ]
    rows = [row for case in results for row in case["rows"]]
    errors = [
        row[name] for row in rows for name in ("entropy_error", "embedding_error") if row[name] is not None
    ]
    assert all(row["ms"] > 0 for row in rows) and len(errors) >= 8 and max(errors) < 0.02


def test_the_table(capsys):
    assert bench("--from", "hidden") == 0
    assert re.search(
        r"flat head, from hidden at temperature 0.8\n.*\n.*\ndenoise, packed +[\d.]+ +1.00",
        capsys.readouterr().out,
    )


def test_a_bad_temperature_is_refused(capsys):
    assert bench("--temperature", "0") != 0
    assert "must be positive" in capsys.readouterr().err


def test_the_compiled_peer_does_the_same_work():
    torch.manual_seed(0)
    operands = torch.randn(1, 16).repeat(4000, 1), torch.randn(5, 16) / 4, None, 3.0, torch.tensor(0.7)
    lean, stock = denoising._lean_step(*operands), denoising.stock_step(*operands)
    torch.testing.assert_close(lean[1:], stock[1:])
    assert (lean.tokens.bincount(minlength=5) - stock.tokens.bincount(minlength=5)).abs().max() < 160
