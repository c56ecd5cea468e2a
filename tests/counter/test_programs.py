"""The example and the benchmarks run."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch

from logitless import cli
from logitless.bench.counter_models import StockExperts, dense_experts
from logitless.bench.text import read_text
from logitless.counter.checkpoint import describe
from logitless.files import read_header

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.cpu_bound


def run(script, monkeypatch, capsys, *arguments):
    monkeypatch.setattr("sys.argv", [script, *map(str, arguments)])
    runpy.run_path(str(ROOT / script), run_name="__main__")
    return capsys.readouterr().out


def test_the_example(monkeypatch, capsys, tmp_path):
    printed = run("examples/counter_moe.py", monkeypatch, capsys, "--steps", 3, "--save", tmp_path / "model")
    losses = [float(loss) for loss in re.findall(r"(\S+) bits", printed)]
    assert len(losses) == 3 and losses[-1] < losses[0]
    assert describe(read_header(tmp_path / "model"))["counter weights"] == 2 * 8 * 3 * 128 * 192


def test_the_quality_study_compares_at_equal_memory(monkeypatch, capsys, tmp_path):
    (text := tmp_path / "text").write_text(read_text(None)[:20000], encoding="utf-8")
    options = "--steps", 2, "--batch", 1, "--text", text, "counter", "ternary,experts=2"
    printed = run("benchmarks/counter_quality.py", monkeypatch, capsys, *options)
    ours, theirs = map(json.loads, printed.splitlines()[1:])
    assert 0.95 < ours["experts' MB"] / theirs["experts' MB"] <= 1
    assert all(result["held-out bits a byte"] < 8.1 for result in (ours, theirs))


def test_the_benchmark(capsys):
    sizes = "--tokens 16 --experts 4 --dim 32 --hidden 32 --layers 1 --seconds 0.01 --device cpu --json"
    assert cli.main(["bench", "counter", *sizes.split()]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert {part: sum(x > 0 for x in found.values()) for part, found in results.items()} == {
        "update": 3,
        "step": 4,
        "memory": 4,
    }


def test_the_benchmarks_baseline_computes_the_same_layer():
    torch.manual_seed(0)
    inputs, outputs = (torch.randn(9, 16), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)), []
    for make in (StockExperts, dense_experts):
        torch.manual_seed(1)
        outputs.append(make(4, 16, 8)(*inputs))
    torch.testing.assert_close(*outputs)
