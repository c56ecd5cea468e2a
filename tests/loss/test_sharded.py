"""A vocabulary sharded over real processes. They start once, and `ranks.py` holds the cases."""

import json

import pytest
from loss import ranks
from machine import run_python

pytestmark = pytest.mark.cpu_bound


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_python(
        ranks.__file__,
        folder,
        CUDA_VISIBLE_DEVICES="",
        TRITON_INTERPRET="1",
        OMP_NUM_THREADS="1",
        LOGITLESS="",
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks.RANKS)]


@pytest.mark.parametrize("case", [case.__name__ for case in ranks.CASES])
def test_on_every_rank(failures, case):
    if case == "the_triton_kernels":
        pytest.importorskip("triton")
    for rank, failed in enumerate(failures):
        assert not failed[case], f"rank {rank}: {failed[case]}"
