"""The manual's code runs as printed, its commands exist, and its links lead somewhere."""

import re
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from drafters import SECOND, random_drafter
from integrations.tiny_models import VOCAB, batch, save_tiny
from machine import GPU
from manual import EXAMPLES, PAGES, sections
from torch.distributed.fsdp import fully_shard

import logitless
from logitless.bench.denoising_model import thin_model
from logitless.cli import main


class Reader(dict):
    """An example's variables. Those that it takes for granted are made when it first uses them."""

    def __init__(self, fixture):
        super().__init__(logitless=logitless, counter=logitless.counter, torch=torch, dist=torch.distributed)
        self.fixture = fixture

    __getattr__ = dict.__getitem__

    def __missing__(self, name):
        self[name] = getattr(transformers, name) if name in CLASSES else GIVEN[name](self)
        return self[name]


def diffusion_gemma():
    model = thin_model(32, VOCAB, 256, torch.float32)
    model.generation_config.max_denoising_steps = 2
    model.save_pretrained("diffusion")
    return "diffusion"


def settings(kind, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return kind("run", max_steps=1, use_cpu=True, bf16=False, **quiet | options)


def grpo_settings():
    kind = pytest.importorskip("trl").GRPOConfig
    return settings(kind, per_device_train_batch_size=2, num_generations=2, max_completion_length=4, beta=0.1)


CLASSES = {"AutoModelForCausalLM", "DiffusionGemmaForBlockDiffusion", "Trainer"}
GIVEN = {
    "name": lambda r: diffusion_gemma() if "DiffusionGemmaForBlockDiffusion" in r else r.folder,
    "folder": lambda r: save_tiny("model", num_hidden_layers=4),
    "model": lambda r: r.AutoModelForCausalLM.from_pretrained(r.folder),
    "tokenizer": lambda r: transformers.AutoTokenizer.from_pretrained(r.folder),
    "tokens": lambda r: batch()["input_ids"],
    "input_ids": lambda r: r.tokens.to(r.model.device),
    "inputs": lambda r: r.tokenizer(["Once upon"], return_tensors="pt"),
    "hidden": lambda r: torch.randn(2, 12, 32, requires_grad=True),
    "weight": lambda r: torch.randn(VOCAB, 32, requires_grad=True),
    "bias": lambda r: torch.randn(VOCAB),
    "labels": lambda r: batch()["labels"],
    "teacher_hidden": lambda r: torch.randn(2, 12, 48),
    "teacher_weight": lambda r: torch.randn(VOCAB, 48),
    "e": lambda r: r.hidden,
    "c": lambda r: r.weight,
    "targets": lambda r: r.labels,
    "group": lambda r: r.fixture("mesh").get_group(),
    "fully_shard": lambda r: partial(fully_shard, mesh=r.fixture("mesh")),
    "arguments": lambda r: settings(transformers.TrainingArguments),
    "data": lambda r: [{"input_ids": row, "labels": row} for row in r.tokens],
    "optimizer": lambda r: (r.counter.convert(r.model), r.counter.CounterOptimizer(r.model))[1],
    "scheduler": lambda r: torch.optim.lr_scheduler.LinearLR(r.optimizer),
    "config": lambda r: grpo_settings(),
    "reward": lambda r: lambda completions, **_: [float(len(set(text))) for text in completions],
    "prompts": lambda r: pytest.importorskip("datasets").Dataset.from_dict({"prompt": ["One", "Two"]}),
    "apply_liger_kernel_to_llama": lambda r: mock.Mock(),
}


def stock_loss(r, bias=None, shift=0):
    logits = torch.nn.functional.linear(r.hidden, r.weight, bias)[:, : r.labels.shape[1] - shift]
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), r.labels[:, shift:])


def served(report, calls=0, generations=0):
    counts = report.engines.total(), report.generations.total()
    return counts == (calls, generations) and not (report.fallbacks or report.stock_generations)


# What each example must leave behind. A new example needs a line here.
OUTCOMES = {
    "README.md#logitless": lambda r: r.loss.isclose(stock_loss(r)),
    "counter.md#counter-weights": lambda r: r.loss < 0.7 * r.x.square().mean(),
    "counter.md#converting-a-model": lambda r: r.report.converted and r.model.from_pretrained("trained"),
    "counter.md#checkpoints": lambda r: r.extra == {"scheduler": r.scheduler.state_dict()},
    "decoding.md#decoding": lambda r: served(r.report, generations=1),
    "decoding.md#decoder": lambda r: r.logits.shape == (*r.tokens.shape, VOCAB),
    "dflash.md#dflash-drafters": lambda r: r.Drafter.from_pretrained("copy").config == r.drafter.config,
    "diffusion.md#diffusiongemma": lambda r: r.report.generations == {"fused": 1},
    "diffusion.md#your-own-loop": lambda r: r.finished.all() and torch.equal(r.text, r.target),
    "distributed.md#ddp-and-fsdp2": lambda r: served(r.report, calls=1),
    "distributed.md#a-vocabulary-split-over-ranks": lambda r: r.loss.isclose(stock_loss(r)),
    "losses.md#losses": lambda r: r.hidden.grad.any() and r.entropy.shape == r.labels.shape,
    "migrating.md#a-whole-model": lambda r: r.report,
    "migrating.md#ligers-cross-entropy": lambda r: r.loss.isclose(stock_loss(r, r.bias)),
    "migrating.md#ligers-distillation-losses": lambda r: 0 < r.loss < 0.7,
    "migrating.md#cut-cross-entropy": lambda r: r.loss.isclose(stock_loss(r, shift=1)),
    "patching.md#patching-a-transformers-model": lambda r: served(r.report, calls=1),
    "sampling.md#sampling": lambda r: r.from_logits.tokens[0] == r.from_logits.argmax[0],
    "speculation.md#speculative-decoding": lambda r: r.report.acceptance_length >= 1,
    "trl.md#trl": lambda r: "TRL" in r.report.taken_over and served(r.report, calls=1, generations=1),
}
IN_PROCESS = [example for example in EXAMPLES if "openai" not in example.code]  # test_serve.py runs that


@pytest.mark.parametrize(("place", "code"), IN_PROCESS, ids=[example.place for example in IN_PROCESS])
def test_an_example(place, code, request, monkeypatch, tmp_path, fresh_accelerate):
    monkeypatch.chdir(tmp_path)
    if not GPU:
        monkeypatch.setattr(torch.nn.Module, "cuda", lambda module: module)
    random_drafter(**SECOND, hidden_size=32, vocab_size=VOCAB).save_pretrained("drafter")
    torch.manual_seed(0)
    reader = Reader(request.getfixturevalue)
    exec(re.sub(r".*# before\n", "", code), reader)  # those lines call another library
    assert OUTCOMES[place](reader)


def commands(page):
    """Each `logitless` command in a code block or span."""
    text = page.read_text(encoding="utf-8").replace("\\\n", "")
    code = "\n".join(re.findall(r"(?s)`+(?:sh\n)?(.*?)`+", text))
    return re.findall(r"(?m)^logitless (?!on )((?:bench|dflash) [a-z-]+|[a-z]+)(.*)", code)


def test_commands_and_their_options_exist(capsys):
    found = [command for page in PAGES for command in commands(page)]
    assert len(found) > 20
    for command, rest in found:
        with pytest.raises(SystemExit, match="0"):
            main([*command.split(), "--help"])
        known, given = (set(re.findall(r"--[a-z-]+", text)) for text in (capsys.readouterr().out, rest))
        assert given <= known, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in dict(sections(target)), (name, anchor)
