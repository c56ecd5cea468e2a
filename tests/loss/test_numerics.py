"""Values at the ends of a dtype's range, mixed precision, and long sums."""

import pytest
import torch
from judging import assert_faithful, assert_passes, cast, check, method_of, on_engines, outcome
from machine import DEVICE
from problems import biased, ignoring, masked, peaked

from logitless import linear_cross_entropy
from logitless.loss import reference
from logitless.loss.record import record_engines
from logitless.verify.rule import relative_error


@pytest.mark.parametrize(
    ("name", "value"),
    [("hidden", torch.nan), ("hidden", torch.inf), ("weight", torch.nan), ("weight", torch.inf)],
)
def test_a_non_finite_input_reaches_the_loss_and_a_gradient(engine, name, value):
    problem = peaked(40)
    row = 3 if name == "hidden" else min(set(range(900, 1000)) - set(problem["labels"].tolist()))
    problem[name][row, 5] = value
    ours = outcome(linear_cross_entropy, problem | method_of(engine))
    assert not ours["loss"].isfinite() and not ours["weight"].isfinite().all()


def test_a_non_finite_upstream_gradient_reaches_the_gradients(engine):
    upstream = {"loss": torch.tensor(torch.inf, device=DEVICE)}
    ours = outcome(linear_cross_entropy, peaked(40) | method_of(engine), upstream=upstream)
    assert not ours["hidden"].isfinite().all() and not ours["weight"].isfinite().all()


def test_entries_masked_by_their_bias_get_no_gradient(engine):
    problem = masked(peaked())
    ours, banned = check(engine, problem), problem["bias"].isneginf()
    assert not ours["weight"][banned].any() and not ours["bias"][banned].any()


@on_engines("portable", "dense")
def test_logits_in_the_hundreds_do_not_overflow(engine):
    problem = peaked(spread=100.0)
    check(engine, problem | {"labels": problem["labels"].roll(1), "reduction": "none"})


@on_engines("portable", "dense")
@pytest.mark.parametrize("workspace_mib", [None, 1.0, 0.3], ids=["whole", "early", "recomputed"])
def test_small_float16_gradients_survive_under_a_loss_scale(engine, workspace_mib):
    problem = peaked(700, 32, 300, dtype=torch.float16, spread=1.0) | {"workspace_mib": workspace_mib}
    problem["hidden"] /= 64  # unscaled, the head's gradient would be subnormal
    check(engine, problem, upstream={"loss": torch.tensor(2.0**14, device=DEVICE)})


@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast_gives_float32_weights_a_float32_gradient(engine, backward_inside):
    narrow = ignoring(peaked())

    def autocast_loss(**problem):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return linear_cross_entropy(**problem)

    with record_engines() as engines, torch.autocast(DEVICE.type, torch.bfloat16, enabled=backward_inside):
        ours = outcome(autocast_loss, cast(narrow, torch.float32) | method_of(engine))
    assert engines == [engine] and {value.dtype for value in ours.values()} == {torch.float32}
    ours |= {name: ours[name].bfloat16() for name in ("hidden", "weight")}
    assert_faithful(ours, narrow, screened=engine == "screened")


@on_engines("portable")
def test_autocast_keeps_a_float32_bias(engine):
    problem = biased(peaked(dtype=torch.float32))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        ours, stock = (outcome(op, problem) for op in (linear_cross_entropy, reference.cross_entropy))
    truth = outcome(reference.cross_entropy, cast(problem, torch.float64))
    assert ours["bias"].dtype == torch.float32
    assert_passes("bias", ours["bias"], stock["bias"], truth["bias"])


@on_engines("portable", pytest.param("dense", marks=pytest.mark.gpu))
def test_the_heads_error_does_not_grow_over_hundreds_of_chunks(engine):
    few = peaked(128, 16, 40) | {"reduction": "sum"}
    many = few | {"hidden": few["hidden"].repeat(256, 1), "labels": few["labels"].repeat(256)}
    truth = outcome(reference.cross_entropy, cast(few, torch.float64))["weight"]
    once = outcome(linear_cross_entropy, few)["weight"]
    summed = outcome(linear_cross_entropy, many | {"workspace_mib": 0.25})["weight"]
    assert relative_error(summed / 256, truth) < 2 * relative_error(once, truth)
