"""A patched model inside PEFT, with adapters on its body and on its head."""

import copy

import pytest
import torch
from integrations.tiny_models import assert_fused, assert_same_step, batch, gradients, tiny
from peft import LoraConfig, PromptTuningConfig, get_peft_model

import logitless
from logitless.integrations import targets


def lora(*modules, **options):
    return LoraConfig(
        task_type="CAUSAL_LM", target_modules=list(modules), lora_alpha=20, init_lora_weights=False, **options
    )


ON_THE_HEAD = lora("q_proj", "lm_head", lora_dropout=0.3)
SAVED_HEAD = lora("q_proj", modules_to_save=["lm_head"])


def peft_twins(config, patch_first=False, family="llama", **overrides):
    stock, patched = tiny(family, **overrides), tiny(family, **overrides)
    report = logitless.patch(patched) if patch_first else None
    wrapped = []
    for model in (stock, patched):
        torch.manual_seed(0)
        wrapped.append(get_peft_model(model, copy.deepcopy(config)).train())
    return *wrapped, report if patch_first else logitless.patch(wrapped[1])


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    "config",
    [
        lora("q_proj", "v_proj"),
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        ON_THE_HEAD,
        SAVED_HEAD,
    ],
    ids=["body", "prompt", "head", "saved head"],
)
def test_trains_as_stock(config, patch_first):
    stock, patched, report = peft_twins(config, patch_first)
    assert_same_step(stock, patched)
    assert_fused(report)
    assert any("lm_head" in name for name in gradients(patched)) == (config in (ON_THE_HEAD, SAVED_HEAD))
    logitless.unpatch(patched)
    patched(**batch())
    assert report.calls == 1


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("family", "options"), [("gemma2", {"use_rslora": True}), ("cohere", {}), ("phi", {"lora_bias": True})]
)
def test_lora_on_a_capped_scaled_or_biased_head(family, options):
    stock, patched, report = peft_twins(lora("lm_head", **options), family=family)
    assert_same_step(stock, patched)
    assert_fused(report)


def test_float32_adapters_on_a_bfloat16_head():
    stock, patched, report = peft_twins(lora("lm_head"), dtype=torch.bfloat16)
    assert_same_step(stock, patched, tolerance=0.05)
    assert {grad.dtype for grad in gradients(patched).values()} == {torch.float32}
    assert_fused(report)


def test_the_frozen_head_is_never_copied(monkeypatch):
    _, patched, _ = peft_twins(ON_THE_HEAD)
    weights, loss = [], targets.linear_cross_entropy
    monkeypatch.setattr(
        targets, "linear_cross_entropy", lambda *args, **kw: weights.append(args[1]) or loss(*args, **kw)
    )
    patched(**batch())
    (weight,) = weights
    assert weight is patched.get_output_embeddings().base_layer.weight and not weight.requires_grad


def test_two_active_adapters():
    stock, patched, report = peft_twins(ON_THE_HEAD)
    for model in (stock, patched):
        torch.manual_seed(2)
        model.add_adapter("second", lora("lm_head", r=3, lora_dropout=0.2))
        model.base_model.set_adapter(["default", "second"])
    assert_same_step(stock, patched)
    assert any("second" in name for name in gradients(patched))
    assert_fused(report)


@pytest.mark.parametrize("config", [ON_THE_HEAD, SAVED_HEAD], ids=["lora", "saved"])
def test_disabled_and_merged_adapters(config):
    stock, patched, report = peft_twins(config)
    losses = []
    for model in (stock, patched):
        for parameter in model.eval().get_output_embeddings().parameters():
            parameter.data *= 1.5 if parameter.requires_grad else 1
        with model.disable_adapter():
            disabled = model(**batch()).loss
        model.merge_adapter()
        merged = model(**batch()).loss
        with model.disable_adapter():
            losses.append([disabled, merged, model(**batch()).loss])
    torch.testing.assert_close(*losses)
    assert abs(disabled - merged) > 0.01
    assert_fused(report, 3)


def test_the_logits_of_a_lora_head():
    stock, patched, _ = peft_twins(ON_THE_HEAD)
    assert_same_step(stock, patched, objective=lambda outputs: outputs.loss + outputs.logits.square().mean())
    outputs = [model.eval()(**batch()) for model in (stock, patched)]
    torch.optim.SGD(patched.parameters(), lr=1).step()
    torch.testing.assert_close(outputs[1].logits.detach(), outputs[0].logits)


def test_dora_stays_stock():
    stock, patched, report = peft_twins(lora("lm_head", use_dora=True), patch_first=True)
    assert_same_step(stock, patched, tolerance=0)
    assert "DoraLinearVariant" in report.left_stock["loss"]


def test_a_batch_of_mixed_adapters_stays_stock():
    stock, patched, report = peft_twins(ON_THE_HEAD)
    inputs = batch() | {"adapter_names": ["default", "__base__"]}
    assert torch.equal(*(model.eval()(**inputs).loss for model in (stock, patched)))
    assert "adapter_names" in report.left_stock["loss"]
