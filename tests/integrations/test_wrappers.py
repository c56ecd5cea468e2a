"""A patched model inside accelerate, torch.compile and torch's parallel wrappers."""

import copy
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from integrations.tiny_models import assert_fused, assert_same_step, batch, tiny, twins
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import logitless


@pytest.fixture
def accelerator(fresh_accelerate):
    return Accelerator(cpu=True, mixed_precision="bf16")


@pytest.mark.parametrize("patch_first", [True, False])
def test_accelerates_mixed_precision(accelerator, patch_first):
    stock, model = accelerator.prepare(tiny()), tiny()
    if patch_first:
        logitless.patch(model)
    model = accelerator.prepare(model)
    report = logitless.patch(model)
    twin = copy.deepcopy(model)
    assert_same_step(stock, twin, tolerance=0.05)
    assert_same_step(stock, model, tolerance=0.05)
    assert_fused(report)

    logitless.unpatch(model)
    assert_same_step(stock, model, tolerance=0)
    assert report.calls == 1

    logitless.patch(model)
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    report = logitless.patch(model)
    assert_same_step(tiny(), model)
    assert_fused(report)


@pytest.fixture
def backend():
    torch.compiler.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


def test_compile(backend):
    stock, patched, report = twins("gemma2", num_hidden_layers=1)
    compiled = torch.compile(patched, backend=backend)
    assert_same_step(stock, compiled)
    graphs = backend.frame_count
    for seed in (1, 2):
        assert_same_step(stock, compiled, batch(seed=seed))
    assert_fused(report, 3)
    assert backend.op_count > 50 and backend.frame_count == graphs  # the body is compiled, and only once
    assert_same_step(stock, compiled, objective=lambda outputs: outputs.logits.square().mean())


def test_compile_around_accelerates_mixed_precision(backend, accelerator):
    stock, patched, report = twins(num_hidden_layers=1)
    stock, patched = accelerator.prepare(stock, patched)
    assert_same_step(stock, torch.compile(patched, backend=backend), tolerance=0.05)
    assert_fused(report)


def test_compile_as_one_graph(backend):
    stock, patched, report = twins(num_hidden_layers=1)
    compiled = torch.compile(patched, backend=backend, fullgraph=True)
    tokens = batch()["input_ids"]
    torch.testing.assert_close(compiled(tokens).logits, stock(tokens).logits)
    with pytest.warns(UserWarning, match="fullgraph"):
        assert_same_step(stock, compiled)
    assert "fullgraph" in report.left_stock["loss"]


def test_a_data_parallel_replica_runs_its_own_weights():
    _, patched, report = twins()
    replica = patched._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica
    assert "DataParallel" in report.left_stock["loss"]


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}], ids=str)
def test_distributed_data_parallel(mesh, options):
    stock, patched, report = twins("gemma2")
    wrapped = DistributedDataParallel(patched, **options)
    for _ in range(2):
        assert_same_step(stock, wrapped)
    assert_fused(report, 2)
    assert_same_step(stock, wrapped, objective=lambda outputs: outputs.loss + outputs.logits.square().mean())


def shard_with_fsdp1(model, mesh, **options):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def shard_as_dtensor(model, mesh):
    return parallelize_module(model, mesh, {"lm_head": ColwiseParallel()})


@pytest.mark.filterwarnings("ignore:.*FSDP")
@pytest.mark.parametrize(
    ("shard", "name"),
    [
        (shard_with_fsdp1, "FSDP1"),
        (partial(shard_with_fsdp1, use_orig_params=True), "FSDP1"),
        (shard_as_dtensor, "DTensor"),
    ],
)
def test_a_sharded_head_is_refused_by_name(mesh, shard, name):
    stock, patched, report = twins()
    expected = stock(**batch()).loss
    stock, patched = shard(stock, mesh), shard(patched, mesh)
    torch.testing.assert_close(patched(**batch()).loss, expected)
    assert report.fallbacks == {f"the head is sharded ({name})": 1}
    assert name in logitless.patch(stock).left_stock["loss"]


def test_export_sees_the_stock_model():
    stock, patched, _ = twins(num_hidden_layers=1, use_cache=False)
    exported = torch.export.export(patched, (), batch()).module()
    torch.testing.assert_close(exported(**batch()).loss, stock(**batch()).loss)
