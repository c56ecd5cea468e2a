"""Model folders as people really save them."""

import json
from pathlib import Path

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from logitless.cli.loading import load_model, readable


@pytest.fixture
def folder(tmp_path):
    GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1)).save_pretrained(tmp_path)
    return tmp_path


def load(name):
    return load_model(str(name), torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_in_an_editors_encoding_are_read(folder, encoding):
    clean, config = load(folder), folder / "config.json"
    config.write_text(config.read_text().replace("\n", "\r\n"), encoding)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 5]}), encoding)
    (folder / "chat_template.jinja").write_text("{{ é }}", encoding)
    assert Path(readable(str(folder)), "chat_template.jinja").read_bytes() == "{{ é }}".encode()
    model = load(folder)
    assert model.generation_config.eos_token_id == [3, 5]
    assert torch.equal(model.lm_head.weight, clean.lm_head.weight)


def test_broken_settings_and_missing_folders_are_named(folder):
    with pytest.raises(ValueError, match="no such folder"):
        load(folder / "nope")
    (folder / "generation_config.json").write_text('{"eos_token_id": 3,}')
    with pytest.raises(ValueError, match=r"generation_config\.json is not valid JSON"):
        load(folder)
