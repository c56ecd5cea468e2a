"""Under `torch.compile` and CUDA graphs, the same values as eagerly."""

from unittest import mock

import pytest
import torch
from judging import assert_faithful, assert_same_bits, call, method_of, on_engines, outcome, trainable
from machine import GPU
from problems import batched, biased, class_weighted, ignoring, peaked
from torch.utils._python_dispatch import TorchDispatchMode

from logitless import linear_cross_entropy
from logitless.loss.record import record_engines

BACKEND = "inductor" if GPU else "aot_eager"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_a_full_graph_changes_no_bit(engine):
    problem = batched(biased(ignoring(peaked(60))), 3) | {"shift": 1} | method_of(engine)
    with record_engines() as engines:
        compiled = outcome(torch.compile(linear_cross_entropy, fullgraph=True, backend=BACKEND), problem)
    assert engines == [engine]  # once: backward found forward's work
    assert_same_bits(compiled, outcome(linear_cross_entropy, problem))


@on_engines("portable")
def test_a_full_graph_with_all_options_and_a_frozen_head(engine):
    problem = batched(class_weighted(biased(ignoring(peaked(60)))), 3)
    problem |= {"logit_scale": 0.5, "softcap": 9.0, "shift": 1, "label_smoothing": 0.1, "z_loss": 0.01}
    problem |= {"reduction": "none", "workspace_mib": 1}
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend=BACKEND)
    assert_same_bits(*(outcome(op, problem, frozen=["weight"]) for op in (compiled, linear_cross_entropy)))
    with torch.no_grad():
        assert_same_bits(call(compiled, problem), call(linear_cross_entropy, problem))


@on_engines("dense")
def test_one_dynamic_graph_serves_every_length(engine):
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, dynamic=True, backend=BACKEND)
    for length in (20, 33, 70):
        problem = batched(peaked(2 * length), 2) | {"shift": 1, "reduction": "none"}
        problem["labels"] = problem["labels"].clone()
        with torch.compiler.set_stance("default" if length == 20 else "fail_on_recompile"):
            assert_same_bits(outcome(compiled, problem), outcome(linear_cross_entropy, problem))


class OurCalls(TorchDispatchMode):
    """Collects the calls of our custom ops, so that no test need know their signatures."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "logitless":
            self.calls.append((op, arguments))
        return op(*arguments, **(keywords or {}))


@on_engines("portable")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_custom_ops_pass_opcheck(engine, reduction):
    with mock.patch("torch.compiler.is_compiling", return_value=True), OurCalls() as seen:
        outcome(linear_cross_entropy, biased(peaked(20, 16, 50)) | {"reduction": reduction})
    assert len(seen.calls) == 2
    for op, arguments in seen.calls:
        detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        assert set(torch.library.opcheck(op, detached).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_captured_step_replays_on_new_inputs(engine):
    static = trainable(ignoring(peaked())) | method_of(engine)

    def step(problem):
        loss = linear_cross_entropy(**problem)
        hidden, weight = torch.autograd.grad(loss, [problem["hidden"], problem["weight"]])
        return {"loss": loss.detach(), "hidden": hidden, "weight": weight}

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        kept = step(static)
    torch.cuda.synchronize()
    copies = {name: value.clone() for name, value in kept.items()}
    with record_engines() as engines, torch.cuda.graph(graph, stream=stream):
        replayed = step(static)
    assert engines == ["dense" if engine == "screened" else engine]  # the screen waits for the device

    for seed in (1, 2):
        problem = ignoring(peaked(seed=seed), slice(seed, None, 3))
        for name, tensor in problem.items():
            static[name].detach().copy_(tensor)
        graph.replay()
        assert_faithful(replayed, problem, upstream={"loss": torch.ones_like(replayed["loss"])})
    assert_same_bits(kept, copies)
