"""`logitless bench`, on heads small enough that only its output matters."""

import json
import re

import pytest
import torch
from problems import biased, peaked

from logitless.bench import heads
from logitless.cli import main
from logitless.verify.rule import relative_error

save_file = pytest.importorskip("safetensors.torch").save_file


def bench(op, *arguments):
    return main(["bench", op, "--device", "cpu", "--seconds", "0", *map(str, arguments)])


def report(capsys, op, *arguments):
    assert bench(op, "--json", *arguments) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def tensors():
    return {name: tensor.cpu() for name, tensor in biased(peaked(40, 16, 200, dtype=torch.float32)).items()}


@pytest.fixture
def head(tensors, tmp_path):
    save_file(tensors, tmp_path / "head.safetensors")
    return tmp_path / "head.safetensors"


def test_the_table_has_us_the_floor_and_each_peer(capsys):
    assert bench("loss", "--flat", "--shape", "32x16x100", "--frozen", "--peers", "stock", "liger") == 0
    printed = capsys.readouterr().out
    assert "32x16x100, bfloat16, flat head, frozen" in printed
    assert re.search(r"^logitless +[\d.]+ +1\.00 .*% +- +portable engine$", printed, re.M)
    assert re.search(r"^bare products +[\d.]+ .*2 x one product$", printed, re.M)
    assert re.search(r"^stock +[\d.]+ ", printed, re.M)
    assert re.search(r"^liger +- .*needs a GPU$", printed, re.M)


def test_json_for_a_head_as_it_is_and_lifted(head, capsys):
    options = ["--softcap", 30, "--ignore", 0.05, "--workspace-mib", 1, "--peers", "stock"]
    found = report(capsys, "loss", "--head", head, "--shape", "40x16x200", "64x32x300", *options)
    assert found["environment"]["device"] == "cpu" and "torch" in found["environment"]
    assert found["settings"].items() >= {"softcap": 30, "ignore": 0.05, "workspace_mib": 1}.items()
    cases = [(result["shape"], result["inputs"]) for result in found["results"]]
    assert cases == [([40, 16, 200], "real"), ([64, 32, 300], "lifted")]
    for result in found["results"]:
        ours, bare, stock = result["rows"]
        assert (ours["name"], bare["name"], stock["name"]) == ("logitless", "bare products", "stock")
        for row in (ours, stock):
            assert row["ms"] > 0 and 0 < row["hidden_error"] < 0.05 and 0 < row["weight_error"] < 0.05


@pytest.mark.parametrize(
    "arguments", [["log-probs", "--entropy-weight", 0.1], ["divergence", "--beta", 0.5]], ids=lambda a: a[0]
)
def test_the_other_ops(head, capsys, arguments):
    (result,) = report(capsys, *arguments, "--head", head, "--dtype", "float32", "--peers")["results"]
    assert result["rows"][0]["hidden_error"] < 1e-4 and result["rows"][0]["weight_error"] < 1e-4


def test_forward_alone_reports_no_gradient_errors(head, capsys):
    (result,) = report(capsys, "log-probs", "--head", head, "--no-grad", "--peers")["results"]
    assert result["rows"][0]["ms"] > 0 and result["rows"][0]["hidden_error"] is None


def test_a_saved_head_reads_back(tensors, head, tmp_path):
    assert bench("loss", "--head", head, "--save-head", tmp_path / "copy", "--peers") == 0
    copy = heads.load(tmp_path / "copy")
    assert torch.equal(copy.labels, tensors["labels"]) and torch.equal(copy.bias, tensors["bias"])
    assert max(relative_error(getattr(copy, name), tensors[name]) for name in ("hidden", "weight")) < 0.01


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda tensors, path: None, "No such file"),
        (lambda tensors, path: path.write_text("a head"), "not a safetensors file"),
        (lambda tensors, path: save_file({"weight": tensors["weight"]}, path), "no tensor 'hidden'"),
        (lambda tensors, path: save_file(tensors | {"labels": tensors["labels"][:3]}, path), "must hold"),
        (lambda tensors, path: save_file(tensors | {"labels": tensors["labels"] + 200}, path), "label"),
        (lambda tensors, path: save_file(tensors | {"bias": tensors["bias"][:3]}, path), "bias"),
    ],
    ids=["missing", "text", "incomplete", "too few labels", "unknown labels", "short bias"],
)
def test_a_bad_file_gets_one_line(tensors, tmp_path, capsys, write, complaint):
    write(tensors, tmp_path / "bad")
    assert bench("loss", "--head", tmp_path / "bad", "--peers") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line


def test_impossible_requests_are_explained(head, capsys):
    assert bench("loss", "--flat") == 2
    assert bench("loss", "--head", head, "--shape", "8x8x8") == 2
    assert re.search("--flat needs --shape.*cannot be lifted", capsys.readouterr().err, re.S)


@pytest.mark.parametrize("arguments", [["--shape", "8x8"], ["--shape", "0x8x8"], ["--ignore", "1"]], ids=str)
def test_malformed_options_are_refused(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench("loss", "--flat", *arguments)
    assert f"argument {arguments[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(("op", "peer"), [("sample", "transformers"), ("packed-head", "bare product")])
def test_draws_are_timed_beside_their_peers(op, peer, capsys):
    assert (
        main(["bench", op, "--flat", "--shape", "16x64x300", "--rows", "2", "--seconds", "0", "--json"]) == 0
    )
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["shape"] for result in results] == [[2, 64, 300]] * 4
    assert all(any(row["name"] == peer and row["us"] > 0 for row in result["rows"]) for result in results)


def test_the_chart_names_every_contender(tmp_path):
    chart = tmp_path / "speed.svg"
    line = ["bench", "loss", "--flat", "--shape", "16x64x300", "--peers", "stock", "--seconds", "0"]
    assert main([*line, "--chart", str(chart)]) == 0
    assert all(word in chart.read_text() for word in ("logitless", "stock", "milliseconds", "16x64x300"))


def test_a_smaller_vocabulary_keeps_each_label_and_its_likeliest_rival(tensors):
    real = heads.Sample(**tensors)
    small = heads.lift(real, 40, 16, 120)
    before, after = (torch.nn.functional.linear(x.hidden, x.weight, x.bias) for x in (real, small))
    assert after.shape == (40, 120)
    torch.testing.assert_close(after.gather(1, small.labels[:, None]), before.gather(1, real.labels[:, None]))
    torch.testing.assert_close(after.amax(1), before.amax(1))


def test_autocast_rounds_every_contender(head, capsys):
    options = ["--dtype", "float32", "--autocast", "--peers", "stock"]
    ours, _, stock = report(capsys, "loss", "--head", head, *options)["results"][0]["rows"]
    assert 1e-4 < ours["hidden_error"] < 0.05 and 1e-4 < stock["hidden_error"] < 0.05
