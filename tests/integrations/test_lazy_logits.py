"""Code that reads `outputs.logits` gets what the stock model would have given it."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_to_fp32
from integrations.tiny_models import VOCAB, assert_fused, assert_same_step, batch, twins

from logitless.bench.memory import peak_bytes


def saved_and_loaded(tensor):
    buffer = io.BytesIO()
    torch.save(tensor, buffer)
    buffer.seek(0)
    return torch.load(buffer)


def changed_through_a_view(logits):
    logits[:, 0].zero_()
    return logits + 0


READERS = {
    "argmax": lambda logits: logits.argmax(-1),
    "slice": lambda logits: logits[..., :-1, :].contiguous(),
    "scaled": lambda logits: logits.float() / 2,
    "half": lambda logits: logits.to(torch.float16),
    "joined": lambda logits: torch.cat([logits, logits]),
    "numpy": lambda logits: torch.from_numpy(logits.detach().cpu().numpy()),
    "list": lambda logits: torch.tensor(logits.tolist()),
    "data": lambda logits: logits.data,
    "saved": saved_and_loaded,
    "pickled": lambda logits: pickle.loads(pickle.dumps(logits)),
    "copied": lambda logits: copy.deepcopy(logits.data),
    "in place": lambda logits: logits.float().mul(1).mul_(3),
    "through a view": changed_through_a_view,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", ["llama", "gemma2", "mamba"])
def test_logits_read_like_stock(family, mode):
    stock, patched, report = twins(family)
    for name, read in READERS.items():
        with mode():
            outputs, expected = patched(**batch()), stock(**batch()).logits
            assert_fused(report)
            assert (outputs.logits.shape, outputs.logits.dtype) == (expected.shape, expected.dtype)
            assert outputs.logits.requires_grad == expected.requires_grad
            assert torch.equal(read(outputs.logits), read(expected)), name
        assert report.logits_built == 1
        report.calls = report.logits_built = 0
        report.engines.clear()


@pytest.mark.parametrize("reading", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("running", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_logits_read_in_another_mode(running, reading):
    stock, patched, _ = twins("gemma2")
    with running():
        actual, expected = patched(**batch()).logits, stock(**batch()).logits
    with reading():
        assert torch.equal(actual[0], expected[0])
        assert torch.equal(actual.detach(), expected)


def test_every_way_to_the_logits():
    stock, patched, report = twins()
    expected = stock(**batch()).logits
    outputs = patched(**batch())
    for logits in (outputs.logits, outputs["logits"], outputs[1], outputs.to_tuple()[1]):
        assert torch.equal(logits, expected)
    assert report.logits_built == 1
    assert repr(outputs.logits.detach()) == repr(expected.detach())
    assert "tensor([[[" in repr(outputs)
    assert torch.equal(patched(**batch(), return_dict=False)[1], expected)


class ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


OBJECTIVES = {
    "logits alone": lambda outputs: F.cross_entropy(outputs.logits.view(-1, VOCAB), torch.arange(24)),
    "loss and logits": lambda outputs: outputs.loss + outputs.logits.logsumexp(-1).square().mean(),
    "autograd function": lambda outputs: ReversedGradient.apply(outputs.logits).square().mean(),
    "in place": lambda outputs: outputs.logits.div_(2).square().mean(),
    "through a view": lambda outputs: changed_through_a_view(outputs.logits).square().mean(),
}


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("family", ["gemma2", "phi"])
def test_logits_are_differentiable(family, objective):
    stock, patched, report = twins(family)
    assert_same_step(stock, patched, objective=OBJECTIVES[objective])
    assert report.engines.total() == 1


def test_autocast_and_accelerates_conversion():
    stock, patched, report = twins("gemma2")
    with torch.autocast("cpu", torch.bfloat16):
        outputs, expected = patched(**batch()), stock(**batch())
    assert outputs.logits.dtype is torch.bfloat16
    converted = convert_to_fp32(outputs)
    converted.loss.backward()
    assert_fused(report)
    assert patched.lm_head.weight.grad.dtype is converted.logits.dtype is torch.float32
    torch.testing.assert_close(converted.loss, expected.loss, rtol=1e-2, atol=0)
    assert torch.equal(converted.logits, expected.logits.float())


CHANGES = {
    "through data": lambda model: model.lm_head.weight.data.mul_(0.9),
    "one entry": lambda model: model.lm_head.weight.detach()[5, 7].add_(1),
    "bias": lambda model: model.lm_head.bias.data[3].add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_logits_are_never_built_from_a_changed_head(change):
    stock, patched, _ = twins("phi")
    unread, read = patched(**batch()), patched(**batch())
    kept = [patched(**batch()).logits.detach(), patched(**batch()).logits.cpu(), read.logits.clone()]
    unread.loss.backward()
    CHANGES[change](patched)
    with pytest.raises(RuntimeError, match="changed since the forward pass"):
        unread.logits.argmax(-1)
    for logits in (*kept, read.logits):
        assert torch.equal(logits, stock(**batch()).logits)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_logits_outlive_the_optimizers_step_until_the_next_call(fused, autocast):
    stock, patched, report = twins("phi")
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        first, second, too_late = (patched(**batch(seed=seed)) for seed in range(3))
        expected = [stock(**batch(seed=seed)).logits for seed in range(2)]
    first.loss.backward()
    torch.optim.AdamW(patched.parameters(), fused=fused).step()
    assert_fused(report, 3)
    assert torch.equal(first.logits, expected[0]) and torch.equal(second.logits, expected[1])
    patched(**batch())
    with pytest.raises(RuntimeError, match="changed since the forward pass"):
        too_late.logits.argmax(-1)


@pytest.mark.parametrize("kept", [False, True])
def test_the_step_copies_the_head_only_for_outputs_that_are_kept(kept):
    _, patched, _ = twins()
    outputs = [patched(**batch()) for _ in range(3)]
    if not kept:
        outputs.clear()
    copied = peak_bytes(torch.optim.SGD(patched.parameters()).step, torch.device("cpu"))
    assert copied == kept * patched.lm_head.weight.nbytes


def test_logits_of_a_frozen_head_outlive_the_step():
    stock, patched, _ = twins()
    patched.lm_head.requires_grad_(False)
    outputs = patched(**batch())
    outputs.loss.backward()
    torch.optim.AdamW(patched.parameters()).step()
    patched(**batch())
    assert torch.equal(outputs.logits, stock(**batch()).logits)


def test_asking_for_the_gradient_of_the_logits_warns():
    _, patched, _ = twins()
    with pytest.warns(UserWarning, match="does not pass through its logits"):
        patched(**batch()).logits.retain_grad()
