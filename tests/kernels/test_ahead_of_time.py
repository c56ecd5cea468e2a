"""Every kernel compiles for each supported architecture, within its shared memory."""

import functools
import json
from unittest import mock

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


def launch_everything():
    """Each op plain and with all options."""
    from logitless.kernels.launch import rehearsing
    from logitless.loss.dense_kernels import rescale

    plain = peaked(8, 32, 1024)
    loaded = biased(plain) | {"softcap": 30.0}
    outcome(linear_cross_entropy, plain | {"method": "screened"})
    outcome(linear_log_probs, loaded | {"method": "screened", "entropy": True})
    with rehearsing():  # what the dense engine launches does not depend on values, so nothing need run
        outcome(linear_cross_entropy, plain)
        outcome(linear_cross_entropy, plain | {"workspace_mib": 0.01})
        outcome(linear_cross_entropy, adapted(loaded) | {"label_smoothing": 0.1, "z_loss": 0.1})
        outcome(linear_log_probs, adapted(loaded) | {"entropy": True})
        outcome(linear_divergence, taught(plain))
        teacher = {"teacher_bias": loaded["bias"], "teacher_softcap": 20.0, "beta": 0.5}
        outcome(linear_divergence, taught(loaded) | teacher)
        rescale(torch.ones(64), torch.ones(()), torch.empty(64, dtype=torch.bfloat16))


@functools.cache
def launches_with(shapes):
    tiles.tiles_for.cache_clear()
    try:
        with (
            mock.patch.object(tiles, "INTERPRETED", shapes._replace(ptx=False)),
            ahead_of_time.recording() as launches,
        ):
            launch_everything()
    finally:
        tiles.tiles_for.cache_clear()
    return launches


def every_kernel():
    kernels = filter(
        lambda value: isinstance(value, ahead_of_time.Kernel),
        (value for module in interpreter.op_modules() for value in vars(module).values()),
    )
    return {(kernel.function.fn.__module__, kernel.function.fn.__name__) for kernel in kernels}


@pytest.mark.parametrize("architecture", SHARED_MEMORY, ids="sm_{}".format)
def test_every_kernel_compiles_and_fits(kernels, architecture):
    launches = launches_with(tiles.tiles_for_architecture(architecture // 10))
    assert {(launch["module"], launch["name"]) for launch in launches} == every_kernel()
    compiler = run_python(
        ahead_of_time.__file__, architecture, stdin=json.dumps(launches), TRITON_INTERPRET="0"
    )
    builds = json.loads(compiler.stdout)
    assert len(builds) == len(launches)
    assert [build for build in builds if build["shared"] > SHARED_MEMORY[architecture]] == []
