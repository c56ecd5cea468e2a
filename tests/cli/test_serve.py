"""`logitless serve`, driven by the real OpenAI client."""

import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from integrations.tiny_models import character_tokenizer, save_tiny, tiny
from manual import EXAMPLES
from speculation.speculating import drafter_of
from transformers import AutoModelForCausalLM

from logitless.cli import main

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.cpu_bound

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}>"
TOKENS = 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    save_tiny(path, eos_token_id=None)
    (path / "chat_template.jinja").write_text(TEMPLATE)
    return str(path)


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    """A client of a running server that has a random drafter, and the server's log."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log, drafter = tmp_path_factory.mktemp("server") / "log", tmp_path_factory.mktemp("drafter") / "saved"
    drafter_of(tiny()).save_pretrained(drafter)
    command = [sys.executable, "-m", "logitless", "serve", folder, "--port", str(port), "--device", "cpu"]
    command += ["--drafter", str(drafter)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 300
            while f"http://127.0.0.1:{port}" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            direct = openai.DefaultHttpxClient(trust_env=False)
            url = f"http://127.0.0.1:{port}/v1"
            yield openai.OpenAI(base_url=url, api_key="unused", http_client=direct, max_retries=0), log
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0, log.read_text()
        finally:
            process.kill()


def stock_reply(folder, text):
    tokenizer, model = character_tokenizer(), AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([tokenizer(text + ">")["input_ids"]])
    reply = model.generate(ids, max_new_tokens=TOKENS)[0, ids.shape[1] :]
    return tokenizer.decode(reply, skip_special_tokens=True)


def test_two_requests_at_once_get_stocks_replies_from_our_decoder(server, folder):
    client, log = server
    served = log.read_text().count("generate calls")

    def ask(text, stream):
        messages = [{"role": "user", "content": text}]
        answer = client.chat.completions.create(
            model=folder, messages=messages, max_tokens=TOKENS, temperature=0, stream=stream
        )
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer if chunk.choices)
        assert answer.usage.completion_tokens == TOKENS
        return answer.choices[0].message.content

    texts = ["Hello", "A longer question?"]
    with ThreadPoolExecutor(2) as threads:
        replies = list(threads.map(ask, texts, [True, False]))
    assert replies == [stock_reply(folder, text) for text in texts]
    ask("Once more", False)  # so that the first two are certainly in the log
    assert f"generate calls: {served + 2} ({served + 2} eager, 0 stock)" in log.read_text()
    assert log.read_text().count("acceptance length: ") >= served + 2


def test_a_requests_temperature_and_seed_apply_to_a_model_that_is_greedy_by_default(server, folder):
    def reply(**options):
        messages = [{"role": "user", "content": "Hello"}]
        answer = server[0].chat.completions.create(
            model=folder, messages=messages, max_tokens=TOKENS, **options
        )
        return answer.choices[0].message.content

    greedy = reply()
    assert greedy == stock_reply(folder, "Hello") != reply(top_p=0.99, seed=1)
    assert (
        greedy != reply(temperature=1, seed=1) == reply(temperature=1, seed=1) != reply(temperature=1, seed=2)
    )


def test_the_manuals_client(server, folder, monkeypatch):
    (code,) = (example.code for example in EXAMPLES if "openai" in example.code)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    *opening, request = code.replace(":8000", f":{server[0].base_url.port}").strip().splitlines()
    names = {"openai": openai, "MODEL": folder}
    exec("\n".join([*opening, f"answer = {request}"]), names)
    assert names["answer"].choices[0].message.content.startswith(stock_reply(folder, "Hello"))


def test_a_port_in_use_is_refused_before_the_model_loads(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", folder, "--port", str(taken.getsockname()[1])]) == 2
    assert "cannot listen on --port" in capsys.readouterr().err


def test_settings_that_the_server_would_misread_are_refused(tmp_path, capsys):
    save_tiny(tmp_path)
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(settings.read_text("utf-8"), "utf-8-sig")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert main(["serve", str(tmp_path), "--port", str(port)]) == 2
    assert "byte-order mark" in capsys.readouterr().err
