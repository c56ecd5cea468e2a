"""The short way that a small loss takes on a GPU."""

import pytest
import torch
from judging import assert_same_bits, call, check, dense_routes, outcome, trainable
from problems import biased, ignoring, normal, peaked
from torch.utils.checkpoint import checkpoint

from logitless import linear_cross_entropy
from logitless.loss import dispatch


@pytest.fixture(autouse=True)
def small(kernels, monkeypatch):
    monkeypatch.setattr(dispatch, "is_small", lambda *_: True)


@pytest.mark.parametrize("frozen", [(), ("bias",), ("weight", "bias"), ("hidden", "bias")], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_it_is_faithful_and_makes_no_job(reduction, frozen):
    problem = ignoring(biased(peaked(70, 32, 301))) | {"reduction": reduction, "logit_scale": 0.9}
    with dense_routes() as steps:
        check("dense", problem, frozen=frozen)
    assert steps == []


@pytest.mark.parametrize("shape", [(1, 8, 3), (129, 136, 257), (300, 1030, 130)], ids=str)
def test_sizes_around_a_tile(shape):
    check("dense", peaked(*shape))


@pytest.mark.parametrize("used", [["log_probs"], ["lse"], ["log_probs", "entropy", "lse"]], ids=str)
def test_log_probs_with_any_of_their_gradients(used):
    upstream = {name: normal(70, seed=seed) for seed, name in enumerate(used)}
    with dense_routes() as steps:
        check("dense", ignoring(peaked(70, 32, 301)) | {"entropy": True}, op="log_probs", upstream=upstream)
    assert steps == []


def test_the_mean_of_no_tokens_is_zero():
    ours = outcome(linear_cross_entropy, ignoring(peaked(5, 32, 300), slice(None)))
    assert not any(value.any() for value in ours.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_repeats_retained_graphs_and_checkpoints_change_no_bit(dtype):
    problem = trainable(peaked(40, 32, 300, dtype=dtype))

    def gradients(loss):
        found = torch.autograd.grad(loss, [problem["hidden"], problem["weight"]], retain_graph=True)
        return {"loss": loss.detach()} | dict(zip(("hidden", "weight"), found, strict=True))

    loss = linear_cross_entropy(**problem)
    first = gradients(loss)
    for again in (
        loss,
        linear_cross_entropy(**problem),
        checkpoint(linear_cross_entropy, **problem, use_reentrant=False),
    ):
        assert_same_bits(first, gradients(again))
    with torch.inference_mode():
        assert torch.equal(call(linear_cross_entropy, problem)["loss"], first["loss"])


def test_a_second_derivative_is_refused():
    problem = trainable(peaked(5, 32, 300))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(linear_cross_entropy(**problem), problem["hidden"], create_graph=True)
