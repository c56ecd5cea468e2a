"""`patch`, `unpatch` and `can_patch`, and what a patched model must still do."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from integrations.tiny_models import VOCAB, assert_fused, assert_same_step, batch, gradients, tiny, twins
from torch import nn
from torch.autograd import forward_ad
from transformers import AutoModelForCausalLM, LlamaForCausalLM
from transformers.loss.loss_utils import ForCausalLMLoss

import logitless
from logitless.integrations.targets import Targets


def attribute_names(model):
    return [sorted(vars(module)) for module in model.modules()]


def test_only_the_instance_is_patched_and_unpatch_undoes_it():
    stock, patched, report = twins()
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    assert type(stock(**batch()).logits) is torch.Tensor
    patched(**batch())
    assert_fused(report)
    logitless.unpatch(patched)
    logitless.unpatch(patched)
    assert attribute_names(patched) == attribute_names(stock)
    assert torch.equal(patched(**batch()).loss, stock(**batch()).loss)
    assert report.calls == 1


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "rwkv", "mixtral"])
@pytest.mark.parametrize("examine", [logitless.patch, logitless.can_patch])
def test_patching_leaves_no_trace(examine, family, training):
    model = tiny(family, rescale_every=1, output_hidden_states=True).train(training)
    model.get_input_embeddings().train(not training)
    original, random_state = copy.deepcopy(model), torch.get_rng_state()
    assert examine(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [m.training for m in model.modules()] == [m.training for m in original.modules()]
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(list(model.buffers()), list(original.buffers()), rtol=0, atol=0)
    if examine is logitless.can_patch:
        assert attribute_names(model) == attribute_names(original)
    hidden_states = [m.eval()(**batch()).hidden_states for m in (model, original)]
    torch.testing.assert_close(*hidden_states, rtol=0, atol=0)


def test_can_patch_gives_the_same_report():
    model = tiny("gemma2")
    expected = logitless.can_patch(model)
    assert logitless.patch(model) == expected == logitless.can_patch(model)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("obstacle", [None, "turned off"])
def test_can_patch_on_a_gpu_needs_the_triton_path(monkeypatch, obstacle):
    monkeypatch.setattr("logitless.integrations.patching.triton_obstacle", lambda *_: obstacle)
    model = tiny().cuda()
    assert bool(logitless.can_patch(model)) == (obstacle is None)
    assert logitless.patch(model)


def test_patching_twice():
    _, patched, report = twins()
    assert logitless.patch(patched) is report
    with pytest.raises(ValueError, match="already patched with bitwise=False"):
        logitless.patch(patched, bitwise=True)


def test_bitwise_keeps_the_stock_loss():
    stock, model = tiny(), tiny()
    report = logitless.patch(model, bitwise=True)
    assert not report and "bitwise" in report.left_stock["loss"]
    assert_same_step(stock, model, tolerance=0)
    with pytest.raises(ValueError, match="already patched with bitwise=True"):
        logitless.patch(model)


def test_calls_without_labels_are_stock():
    stock, patched, report = twins()
    tokens = batch()["input_ids"]
    assert type(patched(tokens).logits) is torch.Tensor
    assert torch.equal(*(model.generate(tokens, max_new_tokens=3) for model in (stock, patched)))
    assert report.calls == 0


def test_report_prints_what_happened():
    _, patched, report = twins("gemma2")
    patched(**batch()).logits.sum()
    patched.lm_head.register_forward_hook(lambda *_: None)
    (engine,) = report.engines
    assert str(report).splitlines()[:2] == [
        "logitless on Gemma2ForCausalLM",
        f"  loss: taken over (cross-entropy, vocabulary {VOCAB}, soft cap 30)",
    ]
    patched(**batch())
    assert f"calls with labels: 2 (1 {engine}, 1 stock)" in str(report)
    assert "1 stock, because the head has hooks" in str(report)
    assert "logits built on demand: 1" in str(report)


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": batch(seed=3)["labels"]},
        {"labels": batch()["labels"].clamp(min=0), "ignore_index": 0},
        {"labels": batch()["labels"][:, -5:], "logits_to_keep": 5},
    ],
    ids=" ".join,
)
def test_loss_arguments_and_the_head_computes_the_loss_once(monkeypatch, extra):
    stock, patched, report = twins("granite", logits_scaling=4.0)
    events, loss = [], Targets.loss
    monkeypatch.setattr(Targets, "loss", lambda *args: events.append(inspect.stack(0)) or loss(*args))
    assert_same_step(stock, patched, batch() | extra)
    assert_fused(report)
    (stack,) = events
    assert "_head_forward" in [frame.function for frame in stack]


def test_labels_by_position():
    stock, patched, report = twins()
    arguments = inspect.signature(stock.forward).bind(**batch())
    arguments.apply_defaults()
    torch.testing.assert_close(patched(*arguments.args).loss, stock(*arguments.args).loss)
    assert_fused(report)


def test_uneven_micro_batches_are_normalised_once():
    stock, patched, report = twins()
    tokens = batch(length=31)["input_ids"]
    labels = tokens.clone()
    labels[0, 4:] = -100
    expected = stock(tokens, labels=labels).loss
    expected.backward()
    parts = [patched(tokens[[i]], labels=labels[[i]], num_items_in_batch=33).loss for i in range(2)]
    sum(parts).backward()
    torch.testing.assert_close(sum(parts), expected)
    torch.testing.assert_close(gradients(patched), gradients(stock))
    assert_fused(report, 2)


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)])
def test_every_label_ignored(count):
    _, patched, _ = twins()
    loss = patched(**batch() | {"labels": torch.full((2, 12), -100)}, num_items_in_batch=count).loss
    loss.backward()
    assert loss == 0
    assert all(not parameter.grad.any() for parameter in patched.parameters())


def test_a_failed_call_raises_as_stock_and_cleans_up():
    stock, patched, _ = twins()
    before = attribute_names(patched)
    with pytest.raises(ValueError, match="batch_size"):
        patched(**batch() | {"labels": batch(length=5)["labels"]})
    assert attribute_names(patched) == before
    assert_same_step(stock, patched)


def test_save_and_load(tmp_path):
    stock, patched, _ = twins()
    patched.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(duplicate):
    stock, patched, report = twins()
    twin = duplicate(patched)
    nn.init.zeros_(patched.lm_head.weight)
    logitless.unpatch(patched)
    assert_same_step(stock, twin)
    assert_fused(logitless.patch(twin))
    assert report.calls == 0 and not gradients(patched)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(reentrant):
    stock, patched, report = twins()
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(stock, patched)
    assert_fused(report)


@pytest.mark.parametrize("tied", [True, False])
def test_resized_vocabulary(tied):
    stock, patched, report = twins(tie_word_embeddings=tied)
    for model in (stock, patched):
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCAB + 9, mean_resizing=False)
    assert_same_step(stock, patched, batch() | {"labels": torch.full((2, 12), VOCAB + 8)})
    assert_fused(report)


def test_a_cap_changed_after_patching():
    stock, patched, report = twins("gemma2")
    for model in (stock, patched):
        model.config.final_logit_softcapping = 1.5
    assert_same_step(stock, patched)
    assert_fused(report)


def test_a_hook_on_the_heads_input_stays_fused():
    stock, patched, report = twins()
    for model in (stock, patched):
        model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    assert_same_step(stock, patched)
    assert_fused(report)


def doubled_loss(*args, **kwargs):
    return 2 * ForCausalLMLoss(*args, **kwargs)


class RoundedLinear(nn.Linear):
    def forward(self, hidden):
        return nn.functional.linear(hidden, self.weight.half().float())


def offload_head(model):
    from accelerate.hooks import ModelHook, add_hook_to_module

    add_hook_to_module(model.lm_head, ModelHook())


ALTERATIONS = {
    "own loss_function": lambda model: setattr(model, "loss_function", doubled_loss),
    "hooks on its output": lambda model: model.lm_head.register_forward_hook(lambda _, __, out: out + 1),
    "or gradient": lambda model: model.lm_head.register_full_backward_pre_hook(lambda _, g: (g[0] * 2,)),
    "RoundedLinear": lambda model: setattr(model.lm_head, "__class__", RoundedLinear),
    "parametrized": lambda model: nn.utils.parametrizations.weight_norm(model.lm_head),
    "accelerate offloads": offload_head,
    "ZeRO-3": lambda model: setattr(model.lm_head.weight, "ds_id", 0),
    "float64": lambda model: model.double(),
}


@pytest.mark.parametrize("reason", ALTERATIONS)
def test_an_altered_model_runs_stock_and_says_why(reason):
    stock, patched, report = twins()
    for model in (stock, patched):
        ALTERATIONS[reason](model)
    assert_same_step(stock, patched, tolerance=0)
    assert [reason in why for why in report.fallbacks] == [True]

    before = attribute_names(stock)
    report = logitless.patch(stock)
    assert reason in report.left_stock["loss"]
    assert ("generate" in report.taken_over) == (reason == "own loss_function")
    assert (attribute_names(stock) != before) == bool(report.taken_over)


class Customised(LlamaForCausalLM):
    """Puts a user's code between the head and the loss."""

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        logits, labels = self.between(logits, labels)
        return self.loss_function(logits, labels, logits.shape[-1])


@pytest.mark.parametrize(
    ("between", "fused"),
    [
        (lambda logits, labels: (logits[..., :100], labels), True),
        (lambda logits, labels: (3 * (logits.float() * 2).tanh() / 0.5, labels), True),
        (lambda logits, labels: (logits, labels.masked_fill(labels > 50, -100)), True),
        (lambda logits, labels: (logits[:, 2:].contiguous(), labels[:, 2:]), False),
        (lambda logits, labels: (logits[..., 1:], labels), False),
        (lambda logits, labels: (logits * -1, labels), False),
        (lambda logits, labels: (logits.tanh().tanh(), labels), False),
        (lambda logits, labels: (logits.mul_(2), labels), False),
        (lambda logits, labels: (logits.div(0.1, rounding_mode="floor"), labels), False),
        (lambda logits, labels: (logits * torch.arange(VOCAB), labels), False),
    ],
)
def test_what_follows_the_head_is_observed(between, fused):
    stock = Customised(tiny().config)
    stock.between = between
    patched = copy.deepcopy(stock)
    report = logitless.patch(patched)
    assert_same_step(stock, patched, objective=lambda loss: loss)
    assert (bool(report), report.engines.total(), report.logits_built) == (fused, fused, 0)


def test_without_a_trial_the_first_call_decides():
    stock, patched = tiny("gemma2"), tiny("gemma2")
    hook = patched.model.register_forward_pre_hook(lambda *_: 1 / 0)
    report = logitless.patch(patched)
    assert not report and "ZeroDivisionError" in report.left_stock["loss"]
    hook.remove()
    assert_same_step(stock, patched)
    assert_fused(report)


def test_things_that_are_no_language_model():
    assert "neither a transformers model" in str(logitless.patch(nn.Linear(2, 2)))
    assert "exactly one" in str(logitless.patch(nn.ModuleList([tiny(), tiny()])))
    assert "meta device" in str(logitless.patch(tiny().to("meta")))
    assert "no language-model head" in str(logitless.patch(tiny().model))
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not str"):
        logitless.patch("gpt2")


def test_two_threads_at_once():
    stock, patched, report = twins()
    barrier = Barrier(2, timeout=60)
    patched.model.register_forward_pre_hook(lambda _, inputs: (barrier.wait(), inputs)[1])
    batches = [batch(seed=0), batch(seed=1)]
    with ThreadPoolExecutor(2) as pool:
        losses = list(pool.map(lambda inputs: patched(**inputs).loss, batches))
    torch.testing.assert_close(losses, [stock(**inputs).loss for inputs in batches])
    assert report.calls == 2


def test_other_modes_of_differentiation_get_the_stock_loss():
    stock, patched, report = twins(attn_implementation="eager")
    labels = batch()["labels"]
    embeddings, direction = torch.randn(2, *labels.shape, 32)

    def derivatives(model):
        def loss(embeddings):
            return model(inputs_embeds=embeddings, labels=labels).loss

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(embeddings, direction))).tangent
        return tangent, torch.func.grad(loss)(embeddings)

    torch.testing.assert_close(derivatives(patched), derivatives(stock), rtol=0, atol=0)
    assert len(report.fallbacks) == 2


def test_an_unpatched_model_is_freed_without_the_collector():
    _, model, _ = twins()
    model(**batch()).loss.backward()
    model.eval().generate(batch()["input_ids"], max_new_tokens=2)
    logitless.unpatch(model)
    weight = weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
