"""`patch(model, bitwise=True)` on DiffusionGemma: stock's results from half of its entropies."""

import contextlib
from unittest import mock

import pytest
import torch
from diffusion_models import STEPS, generate, light_compiler, make_sure, processors, tiny, watching  # noqa: F401
from machine import GPU
from torch.distributions import Categorical

import logitless


def run(model, **options):
    with watching(model) as steps:
        return generate(model, **options), [(step.canvas.tolist(), step.signal.tolist()) for step in steps]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("finishing", [(), (1,), (0, 1, 2)])
def test_every_step_equals_stocks(dtype, mode, finishing):
    model = tiny(dtype)
    make_sure(model, *finishing)
    with mode():
        expected = run(model)
        report = logitless.patch(model, bitwise=True)
        assert run(model) == expected
    assert len(expected[1]) == (4 if len(finishing) == 3 else 2 * STEPS)
    assert (report.entropy_reuses, report.entropy_misses) == (len(expected[1]), 0)
    assert f"entropies: {len(expected[1])} reused, 0 computed again" in repr(report)


@pytest.mark.parametrize(
    "options",
    [
        {"bound": 3.0},
        {"stability_threshold": 0, "confidence_threshold": 0.3},
        {"stability_threshold": 2},
        {"confidence_threshold": None},
        {"eos_token_id": 7, "pad_token_id": 0},
    ],
)
def test_other_settings(options):
    model = tiny()
    make_sure(model, 0)
    expected = run(model, **options)
    logitless.patch(model, bitwise=True)
    assert run(model, **options) == expected


def test_each_entropy_is_computed_once():
    model = tiny()
    logitless.patch(model, bitwise=True)
    with mock.patch.object(Categorical, "entropy", autospec=True, side_effect=Categorical.entropy) as entropy:
        generate(model)
    assert sum(call.args[0].logits.shape[-1] > 1 for call in entropy.call_args_list) == 2 * STEPS


def test_logits_that_stock_widens_after_a_finish_are_a_miss():
    model = tiny()
    make_sure(model, 0)
    options = {"stability_threshold": 0, "confidence_threshold": 0.1}
    expected = run(model, logits_processor=processors(lambda ids, scores: scores.bfloat16()), **options)
    report = logitless.patch(model, bitwise=True)
    assert (
        run(model, logits_processor=processors(lambda ids, scores: scores.bfloat16()), **options) == expected
    )
    assert report.entropy_reuses == 2 and report.entropy_misses == len(expected[1]) - 2 > 0


def compiled(model, bound):
    """While CUDA graphs are still being recorded, stock's own draws differ from call to call."""
    options = {"cache_implementation": "static", "max_new_tokens": 8}
    return [generate(model, bound=bound, **options) for _ in range(4 if GPU else 1)][-1]


@pytest.mark.rare_build
@pytest.mark.usefixtures("light_compiler")
def test_compiled_calls_equal_stocks_and_follow_a_new_bound():
    expected = {bound: compiled(tiny(torch.bfloat16, 1), bound) for bound in (0.1, 50.0)}
    assert expected[0.1] != expected[50.0]
    model = tiny(torch.bfloat16, 1)
    logitless.patch(model, bitwise=True)
    assert {bound: compiled(model, bound) for bound in expected} == expected
    logitless.unpatch(model)
    assert not [name for name in vars(model) if name.startswith("_compiled_") and vars(model)[name]]
    assert compiled(model, 50.0) == expected[50.0]
