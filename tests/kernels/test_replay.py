"""A replayed plan launches what a direct call would, with each call's own tensors and numbers."""

import pytest
import torch
from drawing import normal
from judging import outcome
from problems import peaked

from logitless import PackedHead, denoise, linear_cross_entropy, sample


def test_numbers_change_without_a_new_plan_and_results_are_kept(replaying):
    logits = normal(3, 2, 416)
    first = replaying.check(lambda: sample(logits[0], top_k=3, seed=1, step=1))
    kept, plans = first.tokens.clone(), len(replaying.made)
    for own, seed in zip(logits[1:], (-(2**63), 2**40), strict=True):
        replaying.check(lambda: sample(own, temperature=9.0, top_k=200, seed=seed, step=2**31))  # noqa: B023
    assert torch.equal(first.tokens, kept) and len(replaying.made) == plans == 1
    replaying.check(lambda: sample(logits.view(-1)[1:833].view(2, 416), top_k=3, seed=1))
    assert len(replaying.made) == 2  # for the other alignment


def test_arguments_that_overlap_in_the_first_call_only(replaying):
    weight = normal(272, 48, dtype=torch.bfloat16)
    head, halves = PackedHead(weight, bits=6), torch.full((2,), 0.5, device=weight.device)
    replaying.check(lambda: head.sample(weight[8:10], temperature=halves, min_p=halves, seed=0))
    replaying.check(lambda: head.sample(-weight[:2], temperature=halves * 40, min_p=halves / 9, seed=0))


@pytest.mark.parametrize("method", ["dense", "screened"])
def test_canvases_and_slices_with_descriptors(replaying, monkeypatch, method):
    monkeypatch.setattr("logitless.sampling.denoising.engine.CANVAS", 4)
    monkeypatch.setattr("logitless.sampling.denoising.engine.SLICE", 256)
    head = PackedHead(normal(300, 48, dtype=torch.bfloat16), bits=8)
    hidden = normal(8, 48, seed=1, dtype=torch.bfloat16, spread=0.3)
    replaying.check(lambda: denoise(hidden, head, temperature=0.5, seed=0, method=method))


@pytest.mark.parametrize("method", ["dense", "screened"])
def test_the_losses_nested_arguments_and_results(replaying, monkeypatch, method):
    monkeypatch.setattr("logitless.loss.dispatch.is_small", lambda *_: True)
    for tokens in (slice(30), slice(30, 60)):  # the second time, through the first one's plans
        problem = peaked(60, 32, 1024) | {"method": method}
        problem |= {name: problem[name][tokens].clone() for name in ("hidden", "labels")}
        replaying.check(lambda: list(outcome(linear_cross_entropy, problem).values()))  # noqa: B023
    assert len(replaying.made) == {"dense": 2, "screened": 5}[method]
