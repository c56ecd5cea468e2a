"""The loss inside a larger graph: accumulation, checkpointing, inference and repeatability."""

import random
from functools import partial

import pytest
import torch
from judging import assert_faithful, assert_same_bits, method_of, on_engines, outcome, trainable
from machine import GPU
from problems import batched, ignoring, peaked
from torch.utils.checkpoint import checkpoint

from logitless import linear_cross_entropy
from logitless.loss import reference
from logitless.loss.record import record_engines


@pytest.fixture
def problem(engine):
    return ignoring(peaked(60)) | method_of(engine)


def test_micro_batches_are_normalised_once(engine):
    def accumulated(hidden, weight, labels):
        loss = partial(linear_cross_entropy, reduction="sum", **method_of(engine))
        return (loss(hidden[:30], weight, labels[:30]) + loss(hidden[30:], weight, labels[30:])) / 33

    problem = ignoring(peaked(60), slice(3, 30))
    assert_faithful(outcome(accumulated, problem), problem, screened=engine == "screened")


@on_engines("portable")
def test_a_tied_weight_gets_the_backbones_gradient_too(engine):
    def tied(op, weight, labels, **options):
        return op(weight[labels.roll(1)].tanh(), weight, labels, shift=1, **options)

    problem = batched(peaked(dtype=torch.float32), 3)
    del problem["hidden"]
    ours = outcome(partial(tied, linear_cross_entropy), problem)
    assert_faithful(ours, problem, mathematics=partial(tied, reference.cross_entropy))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(problem, reentrant):
    def run(wrap):
        hidden, weight, labels, method = trainable(problem).values()
        loss = wrap(partial(linear_cross_entropy, method=method), hidden, weight, labels)
        loss.backward()
        return {"loss": loss, "hidden": hidden.grad, "weight": weight.grad}

    assert_same_bits(run(partial(checkpoint, use_reentrant=reentrant)), run(lambda op, *inputs: op(*inputs)))


def test_saved_tensors_may_be_copied(problem):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        copied = outcome(linear_cross_entropy, problem)
    assert_same_bits(copied, outcome(linear_cross_entropy, problem))


def test_a_retained_graph_gives_the_same_gradients_again(problem):
    problem = trainable(problem)
    loss, leaves = linear_cross_entropy(**problem), (problem["hidden"], problem["weight"])
    first, second = (dict(enumerate(torch.autograd.grad(loss, leaves, retain_graph=True))) for _ in range(2))
    assert_same_bits(first, second)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_stays_fused_and_gives_the_training_loss(engine, problem, mode):
    problem = trainable(problem) | {"reduction": "none"}
    with mode(), record_engines() as engines:
        losses = linear_cross_entropy(**problem)
    assert engines == [engine] and not losses.requires_grad
    assert torch.equal(losses, linear_cross_entropy(**problem))


def test_a_call_repeats_and_leaves_inputs_and_generators_alone(problem):
    def state():
        generators = {"cpu": torch.get_rng_state(), "python": torch.tensor(random.getstate()[1])}
        if GPU:
            generators["cuda"] = torch.cuda.get_rng_state()
        return generators | {name: problem[name].clone() for name in ("hidden", "weight", "labels")}

    before, first = state(), outcome(linear_cross_entropy, problem)
    assert_same_bits(state(), before)
    torch.manual_seed(1)
    assert_same_bits(outcome(linear_cross_entropy, problem), first)


@on_engines("portable", "dense")
def test_changing_the_weight_before_backward_is_an_error(problem):
    problem = trainable(problem)
    loss = linear_cross_entropy(**problem)
    with torch.no_grad():
        problem["weight"] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_a_large_call_repeats_on_a_side_stream(engine):
    problem = ignoring(peaked(4096, 80, 20000)) | method_of(engine)
    first = outcome(linear_cross_entropy, problem)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        second = outcome(linear_cross_entropy, problem)
    torch.cuda.synchronize()
    assert_same_bits(first, second)
