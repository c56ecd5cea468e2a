"""`logitless generate`, and its benchmark."""

import json
import re

import pytest
import torch
from integrations.tiny_models import VOCAB, character_tokenizer, save_tiny
from machine import DEVICE
from transformers import AutoModelForCausalLM

from logitless.bench import generation, heads
from logitless.cli import main

TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A chat model whose head is wider than its tokenizer."""
    path = tmp_path_factory.mktemp("model")
    save_tiny(path, vocab_size=2 * VOCAB, eos_token_id=None, max_position_embeddings=40)
    (path / "chat_template.jinja").write_text(TEMPLATE)
    return str(path)


def stock_reply(folder, text, tokens):
    tokenizer, model = character_tokenizer(), AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    ids = torch.tensor([tokenizer(text)["input_ids"]], device=DEVICE)
    reply = model.generate(ids, max_new_tokens=tokens, suppress_tokens=list(range(VOCAB, 2 * VOCAB)))
    return tokenizer.decode(reply[0, len(text) :], skip_special_tokens=True) + "\n"


@pytest.mark.parametrize(("flags", "text"), [([], "[Hi {{ you }}]>"), (["--raw"], "Hi {{ you }}")])
def test_it_streams_stocks_reply_and_prints_the_speed(folder, capsys, flags, text):
    assert main(["generate", folder, "Hi {{ you }}", "--max-new-tokens", "12", "--report", *flags]) == 0
    out, err = capsys.readouterr()
    assert out == stock_reply(folder, text, 12)
    assert re.search(r"12 tokens: .* [\d.]+ tokens/s", err) and "0 stock)" in err


def test_a_reply_ends_at_the_models_last_position(folder, capsys):
    assert main(["generate", folder, "x" * 39, "--raw", "--temperature", "0"]) == 0
    assert re.search(r"1 token in .* tokens/s", capsys.readouterr().err)


def test_a_seed_repeats_a_sampled_reply(folder, capsys):
    def reply(*flags):
        assert main(["generate", folder, "Hi", "--temperature", "2", "--top-k", "0", *flags]) == 0
        return capsys.readouterr().out

    assert reply("--seed", "1") == reply("--seed", "1") != reply("--seed", "2")
    assert reply() != reply()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["", "--raw"], "the prompt is empty"),
        (["x" * 40], "only 40 positions"),
        (["caf\udce9"], "not valid UTF-8"),
        (["Hi", "--device", "abacus"], "--device abacus"),
    ],
)
def test_bad_arguments_are_named(folder, capsys, arguments, message):
    assert main(["generate", folder, *arguments]) == 2
    out, err = capsys.readouterr()
    assert message in err and not out


def test_a_folder_without_a_model_is_named(tmp_path, capsys):
    assert main(["generate", str(tmp_path), "Hi"]) == 2
    assert f"cannot load {tmp_path}" in capsys.readouterr().err


BENCH = "bench generate --flat --shape 16x64x200 --layers 1 --prompt-tokens 5 --new-tokens 3 --repeats 1"


def test_the_benchmark_times_every_case_beside_its_peer(capsys):
    arguments = [*BENCH.split(), "--prompts", "1", "2", "--peers", "eager", "--dtype", "float32"]
    assert main([*arguments, "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    for rows in (result["tokens_per_second"], result["first_call_seconds"]):
        assert [(row["prompts"], row["mode"]) for row in rows] == [
            (batch, mode) for batch in (1, 2) for mode in ("greedy", "sampled")
        ]
        assert all(row["logitless"] > 0 and row["eager"] > 0 for row in rows)
    assert "generate calls: 12" in result["report"] and "0 stock" in result["report"]
    assert main(arguments) == 0
    assert "under a flat 64x200 head" in capsys.readouterr().out


def test_the_benchmark_takes_another_family_and_changing_batches(capsys):
    command = "bench generate --layers 1 --prompts 1 --prompt-tokens 4 --new-tokens 2 --repeats 1 --peers"
    command += " --modes greedy --changing --json --family"
    assert main([*command.split(), "gpt2"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["head"] == [768, 50257] and "generate calls: 6" in result["report"]
    assert main([*command.split(), "gpt1"]) == 2
    assert "no model type 'gpt1'" in capsys.readouterr().err


@torch.no_grad()
def test_the_benchmarks_head_is_given_the_samples_hidden_states():
    sample = heads.flat(16, 128, 200, device=DEVICE)
    model = generation.model_around(sample, layers=4)
    hidden = model.model(torch.arange(16, device=DEVICE)[None]).last_hidden_state[0]
    assert torch.cosine_similarity(hidden, sample.hidden).min() > 0.999
    torch.testing.assert_close(hidden.norm(dim=1).mean(), sample.hidden.norm(dim=1).mean())


def test_a_truncated_chat_template_is_named(tmp_path, capsys):
    save_tiny(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE[:30])
    assert main(["generate", str(tmp_path), "hi"]) == 2
    assert "the chat template of" in capsys.readouterr().err
