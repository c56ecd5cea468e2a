"""Every kernel compiles for each supported architecture, within its shared memory.

Each module in `launches/` has a `launch` that reaches every kernel defined under its `HOMES`.
"""

import functools
import importlib
import json
from pathlib import Path
from unittest import mock

import pytest
from machine import GPU, run_python

from logitless.kernels import tiles

ahead_of_time = pytest.importorskip("ahead_of_time", reason="needs Triton")
interpreter = pytest.importorskip("interpreter", reason="needs Triton")
pytestmark = pytest.mark.skipif(GPU, reason="records interpreted launches; set CUDA_VISIBLE_DEVICES=''")

# The most that one block may opt in to, in bytes.
SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
AREAS = sorted(path.stem for path in (Path(__file__).parents[1] / "launches").glob("*.py"))


def launcher(area):
    return importlib.import_module(f"launches.{area}")


@functools.cache
def launches_with(area, shapes):
    tiles.tiles_for.cache_clear()
    try:
        with (
            mock.patch.object(tiles, "INTERPRETED", shapes._replace(ptx=False)),
            ahead_of_time.recording() as launches,
        ):
            launcher(area).launch()
    finally:
        tiles.tiles_for.cache_clear()
    return launches


def every_kernel():
    kernels = filter(
        lambda value: isinstance(value, ahead_of_time.Kernel),
        (value for module in interpreter.op_modules() for value in vars(module).values()),
    )
    return {(kernel.function.fn.__module__, kernel.function.fn.__name__) for kernel in kernels}


def test_every_kernel_has_a_home():
    homes = tuple(home for area in AREAS for home in launcher(area).HOMES)
    assert [kernel for kernel in every_kernel() if not kernel[0].startswith(homes)] == []


@pytest.mark.parametrize("architecture", SHARED_MEMORY, ids="sm_{}".format)
@pytest.mark.parametrize("area", AREAS)
def test_every_kernel_compiles_and_fits(kernels, area, architecture):
    homes = launcher(area).HOMES
    launches = launches_with(area, tiles.tiles_for_architecture(architecture // 10))
    launches = [launch for launch in launches if launch["module"].startswith(homes)]
    wanted = {kernel for kernel in every_kernel() if kernel[0].startswith(homes)}
    assert {(launch["module"], launch["name"]) for launch in launches} == wanted
    compiler = run_python(
        ahead_of_time.__file__, architecture, stdin=json.dumps(launches), TRITON_INTERPRET="0"
    )
    builds = json.loads(compiler.stdout)
    assert len(builds) == len(launches)
    assert [build for build in builds if build["shared"] > SHARED_MEMORY[architecture]] == []
