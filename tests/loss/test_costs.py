"""Memory and arithmetic: within the workspace, and nothing for a gradient that nobody needs."""

import pytest
import torch
from judging import call, method_of, on_engines, outcome, trainable
from machine import DEVICE, GPU
from problems import ignoring, peaked
from torch.utils.flop_counter import FlopCounterMode

from logitless import linear_cross_entropy
from logitless.bench.memory import peak_bytes
from logitless.loss.record import record_engines

MIB = 2**20


def spare_bytes(engine, problem, frozen=()):
    """The peak of a forward and backward pass, beyond the gradients."""

    def run():
        outcome(linear_cross_entropy, problem | method_of(engine), frozen=frozen)

    if GPU:
        run()  # the self-test and cuBLAS allocate on first use
    with record_engines() as engines:
        peak = peak_bytes(run, DEVICE)
    assert engines == [engine]
    return peak - sum(problem[name].nbytes for name in ("hidden", "weight") if name not in frozen)


@on_engines("portable", "dense")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("workspace_mib", [1, 4])
def test_the_dense_engine_keeps_to_its_workspace(engine, reduction, workspace_mib):
    problem = ignoring(peaked(1500, 80, 1600)) | {"reduction": reduction, "workspace_mib": workspace_mib}
    assert spare_bytes(engine, problem) <= workspace_mib * MIB


@on_engines("screened")
def test_the_screened_engine_keeps_to_its_workspace(engine):
    assert spare_bytes(engine, peaked(250, 80, 3000) | {"workspace_mib": 1}) <= MIB


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [(), ("weight",)], ids=["trained", "frozen"])
def test_a_large_call_keeps_to_its_workspace(engine, frozen):
    problem = peaked(2048, 1024, 20000)
    problem |= {"hidden": problem["hidden"].repeat(4, 1), "labels": problem["labels"].repeat(4)}
    assert spare_bytes(engine, ignoring(problem) | {"workspace_mib": 64}, frozen) <= 64 * MIB


@on_engines("portable", "dense")
def test_a_frozen_head_takes_no_memory_for_its_gradient(engine):
    problem = peaked(8, 512, 2000)
    assert spare_bytes(engine, problem, frozen=["weight"]) < problem["weight"].nbytes / 2


def test_evaluation_holds_nothing_for_backward(engine):
    problem, kept = trainable(peaked(8, 512, 2000)) | method_of(engine), []

    @torch.no_grad()
    def evaluate():
        kept.append(linear_cross_entropy(**problem))

    if GPU:
        evaluate()
    assert peak_bytes(evaluate, DEVICE) < problem["weight"].nbytes
    assert kept[-1].grad_fn is None


def products(run, problem):
    """The multiply-adds of `run`, in units of `hidden @ weight.T`."""
    accumulating = {torch.ops.aten.addmm_: lambda total, a, b, **_: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=accumulating) as counter:
        run()
    return counter.get_total_flops() / (2 * problem["hidden"].numel() * len(problem["weight"]))


@pytest.mark.parametrize(
    ("options", "frozen", "expected"),
    [
        ({}, (), 3),
        ({}, ("weight",), 2),
        ({}, ("hidden",), 2),
        ({"workspace_mib": 2}, (), 3),
        ({"workspace_mib": 2}, ("weight",), 2),
        ({"workspace_mib": 2, "reduction": "none"}, (), 4),
    ],
    ids=str,
)
def test_only_the_needed_products_are_made(options, frozen, expected):
    problem = peaked(2048, 16, 300, dtype=torch.float32) | options
    assert products(lambda: outcome(linear_cross_entropy, problem, frozen=frozen), problem) == expected


def test_evaluation_makes_one_product():
    problem = trainable(peaked(dtype=torch.float32))
    with torch.no_grad():
        assert products(lambda: call(linear_cross_entropy, problem), problem) == 1


def test_ignored_tokens_are_dropped_before_the_products():
    problem = ignoring(peaked(dtype=torch.float32), slice(0, None, 2))
    problem = {name: tensor.cpu() for name, tensor in problem.items()}  # a GPU drops them only in large calls
    assert products(lambda: outcome(linear_cross_entropy, problem | {"reduction": "sum"}), problem) == 1.5
