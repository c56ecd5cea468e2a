"""What is launched: few builds however lengths change, and right results with any architecture's tiles."""

import pytest
from judging import check, method_of, on_engines, outcome
from machine import GPU, run_python
from problems import ignoring, peaked

from logitless import linear_cross_entropy
from logitless.kernels import tiles

ahead_of_time = pytest.importorskip("ahead_of_time", reason="needs Triton")


@on_engines("dense", "screened")
def test_new_lengths_need_no_new_builds(engine):
    def run(length):
        outcome(linear_cross_entropy, peaked(length) | method_of(engine))

    with ahead_of_time.recording() as builds:
        for length in (16, 130):
            run(length)
        known = list(builds)
        for length in (2, 61, 128, 257, *((1000, 2048, 3001, 4096) if GPU else ())):
            run(length)
    assert known and builds[len(known) :] == []


@on_engines("dense", "screened")
@pytest.mark.rare_build
def test_the_tiles_of_consumer_cards(engine, monkeypatch, request):
    compact = tiles.tiles_for_architecture(8)
    monkeypatch.setattr(tiles, "INTERPRETED", compact._replace(ptx=False))
    monkeypatch.setattr(tiles, "tiles_for_architecture", lambda major: compact)
    monkeypatch.setattr(
        "logitless.kernels.replay._compiles", lambda _: False
    )  # plans would outlive the tiles
    tiles.tiles_for.cache_clear()
    request.addfinalizer(tiles.tiles_for.cache_clear)
    check(engine, ignoring(peaked()))


def test_a_rehearsal_names_its_kernels_before_threads_can_race_to():
    program = (
        "import torch\n"
        "from logitless.kernels.launch import rehearsing\n"
        "from logitless.loss.dense_kernels import _rescale, rescale\n"
        "with rehearsing():\n"
        "    rescale(*torch.ones(3, 4))\n"
        "    assert _rescale.function.hash"
    )
    assert run_python("-c", program, TRITON_INTERPRET="0").returncode == 0
