"""A patched model on two ranks, under DDP and FSDP2, trains as a stock one does in one process."""

import pytest
import torch
from integrations import data_parallel_rank
from integrations.data_parallel_rank import CASES, RANKS, STEPS, build, train
from integrations.launching import torchrun

pytestmark = pytest.mark.cpu_bound


def assert_near(actual, expected, tolerance, where):
    assert (actual - expected).norm() <= tolerance * expected.norm(), where


def test_every_layout_equals_one_process(tmp_path):
    """The cases share one launch, which takes longer than all of them."""
    torchrun(RANKS, data_parallel_rank.__file__, tmp_path)
    saved = [torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(RANKS)]
    for case in CASES:
        layout, _ = case
        tolerance = 0.1 if layout == "bfloat16" else 1e-4
        runs, reports = zip(*(results[case] for results in saved), strict=True)
        one_process = train(build(layout), list(range(RANKS)))
        for step, expected, *ranks in zip(STEPS, one_process, *runs, strict=True):
            where = (*case, step)
            assert_near(sum(rank["loss"] for rank in ranks) / RANKS, expected["loss"], tolerance, where)
            for rank in ranks:
                for mine, theirs in zip(rank["gradients"], expected["gradients"], strict=True):
                    assert_near(mine, theirs, tolerance, where)
            if step == "logits read":
                assert_near(ranks[0]["logits"], expected["logits"], tolerance, where)
        # The last step builds logits twice, once for the gradient of the cap. Rank 0 also reads them.
        for report, logits_built in zip(reports, (3, 2), strict=True):
            assert report and not report.fallbacks, (case, report)
            assert (report.calls, report.logits_built) == (len(STEPS), logits_built), (case, report)
