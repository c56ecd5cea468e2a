"""`logitless check`: its table, and its exit status."""

import re

import pytest
import torch
from machine import DEVICE

from logitless.cli import check, main
from logitless.loss import portable


def table(capsys):
    lines = capsys.readouterr().out.splitlines()
    return lines[0], [re.split(r"\s{2,}", line) for line in lines if line.startswith("linear_")]


def test_a_cpu_passes_the_portable_path_and_says_why_it_skips_the_others(capsys):
    assert main(["check", "--device", "cpu"]) == 0
    versions, rows = table(capsys)
    assert "torch" in versions and "logitless" in versions
    assert {row[0] for row in rows} == {"linear_cross_entropy", "linear_log_probs", "linear_divergence"}
    assert {row[1] for row in rows} == {"portable", "small", "dense", "screened"}
    for _, path, _, _, error, stock_error, verdict in rows:
        if path == "portable":
            assert verdict == "pass" and float(error) < 0.1 and float(stock_error) < 0.1
        else:
            assert verdict == "skipped: Triton kernels do not run on cpu"


@pytest.mark.usefixtures("gated_kernels")
@pytest.mark.rare_build
@pytest.mark.parametrize("path", ["dense", "screened"])
def test_the_triton_paths_pass(path, capsys, monkeypatch):
    # Float16 runs the same kernels, and the whole table would take the interpreter a minute.
    chosen = [
        row
        for row in check._checks(DEVICE)
        if row[0].startswith("linear_") and row[1:3] == (path, torch.bfloat16)
    ]
    monkeypatch.setattr(check, "_checks", lambda device: chosen)
    assert main(["check"]) == 0
    assert [row[-1] for row in table(capsys)[1]] == ["pass"] * len(chosen)


def test_every_system_has_a_self_test(gated_kernels):
    ops = {row[0] for row in check._checks(DEVICE)}
    assert {
        "linear_cross_entropy",
        "sample",
        "PackedHead",
        "denoise",
        "layers",
        "speculation",
        "counter",
    } <= ops


def test_a_wrong_result_fails(capsys, monkeypatch):
    monkeypatch.setattr(portable, "rescale", lambda source, ratio, target: target.copy_(source))
    assert main(["check", "--device", "cpu"]) == 1
    assert "FAIL: rescaled gradient" in {row[-1] for row in table(capsys)[1]}


def test_an_exception_fails_its_row_only(capsys, monkeypatch):
    def broken(*arguments):
        raise RuntimeError("no\nkernel image")

    monkeypatch.setattr(portable, "statistics_for_backward", broken)
    assert main(["check", "--device", "cpu"]) == 1
    verdicts = {row[-1] for row in table(capsys)[1]}
    assert {"FAIL: RuntimeError: no kernel image", "skipped: Triton kernels do not run on cpu"} <= verdicts


def test_an_unknown_device_is_named(capsys):
    assert main(["check", "--device", "abacus"]) == 2
    assert "--device abacus" in capsys.readouterr().err
