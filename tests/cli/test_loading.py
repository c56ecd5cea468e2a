"""Model folders as people really save them."""

import pytest
import torch
from integrations.tiny_models import save_tiny

from logitless.cli import main
from logitless.cli.loading import load_model, load_tokenizer

SETTINGS = ["config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"]


@pytest.fixture
def folder(tmp_path):
    save_tiny(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("é\n{{ messages[0].content }}", "utf-8")
    return tmp_path


def load(folder):
    return load_tokenizer(str(folder)), load_model(str(folder), torch.float32, torch.device("cpu"))


def test_windows_line_ends_change_nothing(folder):
    def facts():
        tokenizer, model = load(folder)
        return tokenizer.chat_template, model.config.to_dict(), model.generation_config.to_dict()

    clean = facts()
    for name in SETTINGS:
        (folder / name).write_bytes((folder / name).read_bytes().replace(b"\n", b"\r\n"))
    assert facts() == clean


@pytest.mark.parametrize(
    ("encoding", "cause"), [("utf-8-sig", "has a byte-order"), ("utf-16", "is not UTF-8")]
)
@pytest.mark.parametrize("name", SETTINGS)
def test_an_encoding_that_transformers_misreads_is_named(folder, name, encoding, cause):
    (folder / name).write_text((folder / name).read_text("utf-8"), encoding)
    with pytest.raises(ValueError, match=f"{name} {cause}"):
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
