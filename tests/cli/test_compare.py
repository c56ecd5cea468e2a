"""`logitless compare` on a tiny model in a local folder."""

import argparse
import re
import shutil

import pytest
import torch
from integrations.tiny_models import tiny
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from logitless.bench.memory import peak_bytes
from logitless.bench.text import read_text
from logitless.cli import compare

TEXT = "Zwölf Boxkämpfer\njagen Viktor\n" * 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny("gpt2", vocab_size=256, n_positions=64).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def run(*arguments):
    parser = argparse.ArgumentParser()
    compare.add_arguments(parser)
    return compare.run(parser.parse_args(["--device", "cpu", *map(str, arguments)]))


def test_both_runs_learn_alike(folder, capsys):
    assert run(folder, "--steps", 5, "--learning-rate", 0.01) == 0
    printed = capsys.readouterr()
    curves = [tuple(map(float, row)) for row in re.findall(r"^\d+ +(\S+) +(\S+) +\S+$", printed.out, re.M)]
    stock, patched = zip(*curves, strict=True)
    assert len(stock) == 5 and stock[-1] < stock[0]
    assert patched == pytest.approx(stock, abs=2e-3)
    assert "5 AdamW steps of 2 x 64 tokens" in printed.out  # the default length, cut to the model's
    assert "step time (ms)" in printed.out and "peak memory (MiB)" in printed.out
    assert re.search(r"calls with labels: 5 \(5 \w+, 0 stock\)", printed.out)
    assert "5/5" in printed.err


def test_a_text_shorter_than_the_run_is_repeated(folder, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    assert run(folder, "--text", tmp_path / "text", "--steps", 8) == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*notes.txt: No such file"),
        (b" \r\n", "notes.txt is empty"),
        (b"a few words", "notes.txt is too short: it has 12 tokens and one batch takes 128"),
        (TEXT.encode("cp1252"), "notes.txt is not UTF-8"),
        ("ascii".encode("utf-16-le"), "notes.txt is not UTF-8"),
    ],
    ids=["missing", "empty", "short", "cp1252", "utf-16"],
)
def test_bad_text(folder, tmp_path, content, message):
    path = tmp_path / "notes.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises((ValueError, OSError), match=message):
        run(folder, "--text", path)


def test_a_length_past_the_models_positions(folder):
    with pytest.raises(ValueError, match="more than the 64 positions"):
        run(folder, "--length", 65)


def test_bad_model_folders(folder, tmp_path):
    with pytest.raises(ValueError, match=r"cannot load .* as a model folder"):
        run(tmp_path)
    shutil.copy(folder / "config.json", tmp_path)
    with pytest.raises(ValueError, match="has no tokenizer files"):
        run(tmp_path)
    shutil.copytree(folder, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        run(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="is a PEFT adapter"):
        run(tmp_path)


def test_a_model_that_cannot_be_patched(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tiny("cpmant", dim_head=16, dim_ff=32).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="cannot be patched: the model does not compute its loss"):
        run(tmp_path)


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_text(tmp_path / "text") == TEXT


def test_peak_bytes_is_the_peak_and_not_the_total():
    def allocate():
        for size in (1000, 3000, 2000):
            torch.empty(size, dtype=torch.uint8)

    assert peak_bytes(allocate, torch.device("cpu")) == 3000
