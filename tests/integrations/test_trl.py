"""TRL's own trainers run a patched model on our engines, and log what they log without the patch."""

import copy
from unittest import mock

import pytest
import torch
from integrations.launching import run_on_cpu
from integrations.tiny_models import batch, character_tokenizer, gradients, save_tiny, tiny, twins
from peft import LoraConfig
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import logitless
from logitless.integrations.trl_head import OUTPUTS
from logitless.loss.record import record_engines

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
utils = pytest.importorskip("trl.trainer.utils")
STOCK = pytest.importorskip("trl.kernels").ChunkedLogProbFunction

PROMPTS = [f"{n} and {n * n} is" for n in range(8)]
ANSWERS = [f" {n + n * n}" + "!" * n for n in range(8)]


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


# The trainer, its columns, its configuration and its other arguments.
RECIPES = {
    "SFT": ({"completion": ANSWERS}, {}, {}),
    "DPO": ({"chosen": ANSWERS, "rejected": ANSWERS[::-1]}, {"use_weighting": True}, {}),
    "GRPO": (
        {},
        {"num_generations": 2, "max_completion_length": 5, "temperature": 0.8, "beta": 0.1},
        {"reward_funcs": reward},
    ),
    "KTO": ({"completion": ANSWERS, "label": [True, False] * 4}, {}, {}),
}
RECIPES["RLOO"] = RECIPES["GRPO"]


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch, fresh_accelerate):
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", STOCK)


@pytest.fixture
def stock_calls(monkeypatch):
    """Grows whenever TRL's own function multiplies by a model's head."""
    calls, apply = [], STOCK.apply

    def counted(hidden, *arguments):
        if hidden.shape[-1] == 32:
            calls.append(hidden.shape)
        return apply(hidden, *arguments)

    monkeypatch.setattr(STOCK, "apply", counted)
    return calls


def make_trainer(name, model, folder, bf16=False, **arguments):
    columns, options, more_arguments = RECIPES[name]
    config = getattr(trl, f"{name}Config")(
        str(folder / "run"),
        max_steps=2,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        bf16=bf16,
        **options,
    )
    torch.manual_seed(0)
    return getattr(trl, f"{name}Trainer")(
        model=model,
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS, **columns}),
        processing_class=character_tokenizer(),
        **arguments | more_arguments,
    )


def stock_draws():
    """Our `generate` has another random stream, and so would give GRPO other completions."""

    def stock(model, kept, report, args, kwargs):
        return type(model).generate(model, *args, **kwargs)

    return mock.patch("logitless.integrations.decoding.route.generate", stock)


def metrics(trainer):
    trainer.train()
    return {
        (entry["step"], name): value
        for entry in trainer.state.log_history[:-1]
        for name, value in entry.items()
        if "time" not in name and "per_second" not in name
    }


@pytest.mark.parametrize(
    ("name", "when", "adapter", "bf16"),
    [
        ("SFT", "before", None, False),
        ("SFT", "before", None, True),
        ("SFT", "after", {}, False),
        ("DPO", "before", None, False),
        ("DPO", "before", {"modules_to_save": ["lm_head"]}, False),
        ("GRPO", "after", None, False),
        ("GRPO", "before", {}, False),
        ("KTO", "after", None, False),
        ("RLOO", "after", None, False),
    ],
    ids=str,
)
def test_trainers_log_the_same_metrics(tmp_path, stock_calls, name, when, adapter, bf16):
    path = save_tiny(tmp_path / "model")

    def trainer_for(model):
        peft_config = None if adapter is None else LoraConfig(task_type="CAUSAL_LM", **adapter)
        return make_trainer(name, model, tmp_path, bf16, peft_config=peft_config)

    expected = metrics(trainer_for(AutoModelForCausalLM.from_pretrained(path)))
    total = len(stock_calls)
    stock_calls.clear()

    model = AutoModelForCausalLM.from_pretrained(path)
    if when == "before":
        logitless.patch(model)
    trainer = trainer_for(model)
    report = logitless.patch(trainer.model)
    with record_engines() as engines, stock_draws():
        actual = metrics(trainer)

    assert {(2, "loss"), (2, "grad_norm"), (2, "entropy")} <= set(expected)
    assert actual == pytest.approx(expected, rel=3e-2 if bf16 else 1e-3, abs=1e-4)
    passes = 3 if name == "RLOO" else 2  # the policy's and the reference's; RLOO adds the old policy's
    reference_calls = 0 if getattr(trainer, "ref_model", None) is None else total // passes
    assert len(stock_calls) == reference_calls
    assert report.engines.total() == report.calls == total - reference_calls > 0, report
    assert len(engines) >= report.calls and "TRL" in report.taken_over and report


def fused(model, inputs=None, **arguments):
    return model(**inputs or batch(), fused_lm_head=True, **arguments)


def trl_twins(*args, outputs=OUTPUTS, **kwargs):
    stock, patched, report = twins(*args, **kwargs)
    for model in (stock, patched):
        utils.add_fused_lm_head(model, temperature=0.7, outputs=outputs)
    return stock, patched, report


@pytest.mark.parametrize(
    ("family", "outputs"),
    [("phi", OUTPUTS), ("cohere", OUTPUTS), ("gemma2", ("log_probs", "entropy", "log_sum_sq_probs"))],
)
def test_every_output_and_gradient(family, outputs):
    stock, patched, report = trl_twins(family, outputs=outputs)
    results = [fused(model) for model in (stock, patched)]
    for result in results:
        ((result.log_probs + result.entropy) * torch.linspace(-1, 1, 11)).sum().backward()
    torch.testing.assert_close(*map(dict, results), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gradients(patched), gradients(stock), rtol=1e-3, atol=1e-3)
    assert report.engines.total() == 1


def test_a_padded_vocabulary():
    stock, patched, report = twins()
    for model in (stock, patched):
        model.config.unpadded_vocab_size = 100
        utils.add_fused_lm_head(model, outputs=OUTPUTS)
    torch.testing.assert_close(dict(fused(patched)), dict(fused(stock)))
    assert report.engines.total() == 1


@pytest.mark.parametrize(
    ("family", "arguments", "reason"),
    [
        ("gemma2", {}, "mean of capped logits"),
        ("llama", {"score_ids": batch()["input_ids"][..., None]}, "score_ids"),
    ],
)
def test_what_we_cannot_serve_goes_back_to_trl(family, arguments, reason):
    stock, patched, report = trl_twins(family)
    torch.testing.assert_close(*(dict(fused(m, **arguments)) for m in (stock, patched)), rtol=0, atol=0)
    assert [reason in why for why in report.fallbacks.elements()] == [True] and not report.engines


@pytest.mark.parametrize("head_alone", [True, False])
def test_fsdp2(mesh, head_alone):
    stock, patched, report = trl_twins()
    for model in (stock, patched):
        for unit in [model.lm_head, model] if head_alone else [model]:
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        fused(model).loss.backward()
    torch.testing.assert_close(
        *([grad.to_local() for grad in gradients(m).values()] for m in (patched, stock))
    )
    assert report.engines.total() == report.calls == 1


def test_zero_3_is_refused_by_name():
    _, patched, report = trl_twins()
    patched.lm_head.weight.ds_id = 0
    fused(patched)
    assert report.fallbacks == {"the head is sharded (DeepSpeed ZeRO-3)": 1}


def test_other_models_keep_trls_function(stock_calls):
    stock, patched, report = trl_twins()
    stock.lm_head.weight = patched.lm_head.weight
    bitwise = tiny()
    logitless.patch(bitwise, bitwise=True)
    utils.add_fused_lm_head(bitwise)
    fused(patched)
    logitless.unpatch(patched)
    for model in (stock, bitwise, patched):
        fused(model)
    assert (report.calls, len(stock_calls)) == (1, 3)


def test_a_copy_has_its_own_report():
    _, patched, report = twins()
    twin = copy.deepcopy(patched)
    utils.add_fused_lm_head(twin)
    fused(twin)
    assert (report.calls, logitless.patch(twin).calls) == (0, 1)


def test_compile(stock_calls):
    stock, patched, report = trl_twins(num_hidden_layers=1)
    torch.compiler.reset()
    loss = fused(torch.compile(patched, backend="eager")).loss
    torch.compiler.reset()
    assert report.engines.total() == 1 and not stock_calls
    torch.testing.assert_close(loss, fused(stock).loss)


class OtherArguments(STOCK):
    @staticmethod
    def forward(ctx, *arguments):
        return STOCK.forward(ctx, *arguments)


class OtherResults(STOCK):
    @classmethod
    def apply(cls, *arguments):
        log_probs, *others = STOCK.apply(*arguments)
        return -log_probs, *others


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("name", "changed", "reason"),
    [
        ("_ChunkedLogProbFunction", OtherArguments, "other arguments"),
        ("_ChunkedLogProbFunction", OtherResults, "other results"),
        ("add_fused_lm_head", lambda model: None, "does not go through"),
    ],
)
def test_a_changed_trl_keeps_its_own_path(monkeypatch, name, changed, reason, patch_first):
    stock, model = tiny(), tiny()
    report = logitless.patch(model) if patch_first else None
    for each in (stock, model):
        utils.add_fused_lm_head(each)
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", STOCK)
    monkeypatch.setattr(utils, name, changed)
    report = report or logitless.patch(model)
    assert torch.equal(fused(model).log_probs, fused(stock).log_probs)
    assert reason in report.left_stock["TRL"] and report.calls == 0
    assert getattr(utils, name) is changed


@pytest.mark.cpu_bound
def test_patching_before_trl_is_imported():
    code = """
import sys
from integrations.tiny_models import batch, twins
_, model, report = twins()
assert "trl" not in sys.modules
from trl.trainer.utils import add_fused_lm_head
add_fused_lm_head(model)
model(**batch(), fused_lm_head=True)
print(report)
"""
    assert "TRL: taken over" in run_on_cpu("-c", code)


def test_grpo_draws_its_completions_with_our_generate(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "model"))
    report = logitless.patch(model)
    logged = metrics(make_trainer("GRPO", model, tmp_path, False))
    assert report.generations.total() == 2 and not report.stock_generations, report
    assert logged[2, "completions/mean_length"] > 0 and logged[2, "grad_norm"] >= 0
