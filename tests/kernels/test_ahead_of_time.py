"""Every kernel compiles for each supported architecture, within its shared memory."""

import json

import pytest
import torch
from judging import outcome
from machine import GPU, run_python
from problems import adapted, biased, peaked, taught

from logitless import linear_cross_entropy, linear_divergence, linear_log_probs
from logitless.kernels import tiles

ahead_of_time = pytest.importorskip("ahead_of_time", reason="needs Triton")
interpreter = pytest.importorskip("interpreter", reason="needs Triton")
pytestmark = pytest.mark.skipif(GPU, reason="records interpreted launches; set CUDA_VISIBLE_DEVICES=''")

# The most that one block may opt in to, in bytes.
SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}


def plain_calls():
    problem = peaked(8, 256, 1024)
    outcome(linear_cross_entropy, problem | {"method": "screened"})
    outcome(linear_cross_entropy, problem)
    outcome(linear_cross_entropy, problem | {"workspace_mib": 0.01})
    outcome(linear_divergence, taught(problem))


def loaded_calls():
    problem = biased(peaked(8, 256, 1024)) | {"softcap": 30.0}
    outcome(linear_log_probs, problem | {"method": "screened", "entropy": True})
    outcome(linear_log_probs, adapted(problem) | {"entropy": True})
    outcome(linear_cross_entropy, adapted(problem) | {"label_smoothing": 0.1, "z_loss": 0.1})
    teacher = {"teacher_bias": problem["bias"], "teacher_softcap": 20.0, "beta": 0.5}
    outcome(linear_divergence, taught(problem) | teacher)


def rescaling():
    """The early route's last step, without the hundreds of tokens that would lead to it."""
    from logitless.loss.dense_kernels import rescale

    rescale(torch.ones(64), torch.ones(()), torch.empty(64, dtype=torch.bfloat16))


@pytest.fixture
def record(kernels, monkeypatch):
    def launches(architecture, *runs):
        shapes = tiles.tiles_for_architecture(architecture // 10)
        monkeypatch.setattr(tiles, "INTERPRETED", shapes._replace(ptx=False))
        tiles.tiles_for.cache_clear()
        with ahead_of_time.recording() as seen:
            for run in runs:
                run()
        return seen

    yield launches
    tiles.tiles_for.cache_clear()


def every_kernel():
    kernels = filter(
        lambda value: isinstance(value, ahead_of_time.Kernel),
        (value for module in interpreter.op_modules() for value in vars(module).values()),
    )
    return {(kernel.function.fn.__module__, kernel.function.fn.__name__) for kernel in kernels}


@pytest.mark.parametrize("architecture", SHARED_MEMORY, ids="sm_{}".format)
def test_every_kernel_compiles_and_fits(record, architecture):
    launches = record(architecture, plain_calls, loaded_calls, rescaling)
    assert {(launch["module"], launch["name"]) for launch in launches} == every_kernel()
    compiler = run_python(
        ahead_of_time.__file__, architecture, stdin=json.dumps(launches), TRITON_INTERPRET="0"
    )
    builds = json.loads(compiler.stdout)
    assert len(builds) == len(launches)
    assert [build for build in builds if build["shared"] > SHARED_MEMORY[architecture]] == []
