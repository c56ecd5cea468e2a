"""Model folders as people really save them."""

from pathlib import Path

import pytest
import torch
from integrations.tiny_models import save_tiny

from logitless.cli import main
from logitless.cli.loading import load_model, load_tokenizer, readable

SETTINGS = ["config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"]


@pytest.fixture
def folder(tmp_path):
    save_tiny(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("é\n{{ messages[0].content }}", "utf-8")
    return tmp_path


def load(folder):
    return load_tokenizer(str(folder)), load_model(str(folder), torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_marks_and_windows_line_ends_change_nothing(folder, encoding):
    def facts():
        tokenizer, model = load(folder)
        settings = model.config.to_diff_dict(), model.generation_config.to_dict()
        return tokenizer.chat_template, *settings, model.lm_head.weight.tolist()

    clean = facts()
    for name in SETTINGS:
        (folder / name).write_text((folder / name).read_text("utf-8"), encoding, newline="\r\n")
    assert facts() == clean


def test_merges_with_bare_cr_line_ends_are_read_as_lines(tmp_path):
    (tmp_path / "merges.txt").write_bytes(b"#version: 0.2\ra b\r")
    with readable(str(tmp_path)) as source:
        assert Path(source, "merges.txt").read_bytes() == b"#version: 0.2\na b\n"


def test_a_legacy_encoding_is_named(folder):
    (folder / "chat_template.jinja").write_text("é {{ x }}", "latin-1")
    with pytest.raises(ValueError, match=r"chat_template\.jinja.*utf-8"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("generation_config.json", '{"eos_token_id": 3,}', "generation_config.json is not valid JSON"),
        ("config.json", '{"model_type": "llama", "vocab_size": "131"}', "'vocab_size' expected int"),
        ("model.safetensors", "half", "truncated or damaged"),
    ],
)
@pytest.mark.parametrize("command", ["generate {} Hello", "compare {} --length 8", "bench loss --model {}"])
def test_a_broken_file_is_named(folder, capsys, command, name, content, message):
    (folder / name).write_text(content)
    assert main([word.format(folder) for word in command.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ValueError, match="no such folder"):
        load(tmp_path / "nope")
