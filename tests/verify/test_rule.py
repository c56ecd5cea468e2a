"""The comparison rule accepts rounding and nothing else."""

import pytest
import torch
from problems import normal
from verify.faults import FAULTS

from logitless.verify.rule import SCREENED_GRADIENT_ERROR, compare, relative_error

LIMITS = pytest.mark.parametrize("limit", [None, SCREENED_GRADIENT_ERROR])


@pytest.fixture
def truth():
    return normal(20000, 16).double() * 1e-9  # far below any absolute tolerance


@LIMITS
def test_rounding_passes(truth, limit):
    assert compare(truth.bfloat16(), truth.bfloat16(), truth, limit=limit).passed


@LIMITS
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails(truth, fault, limit):
    stock = truth.bfloat16()
    assert not compare(FAULTS[fault](stock), stock, truth, limit=limit).passed


def test_one_bad_row_fails_although_the_norm_would_pass(truth):
    comparison = compare(FAULTS["one bad row"](truth.bfloat16()), truth.bfloat16(), truth)
    assert comparison.error <= comparison.bound and comparison.worst_row > comparison.row_bound


@pytest.mark.parametrize(("ratio", "passed"), [(1.2, True), (1.3, False)])
def test_the_bound_is_a_quarter_above_stocks_error(truth, ratio, passed):
    assert compare((truth * (1 + 0.01 * ratio)).float(), (truth * 1.01).float(), truth).passed == passed


def test_a_limit_overrides_a_poor_stock(truth):
    assert not compare(truth * 1.02, truth * 1.1, truth, limit=SCREENED_GRADIENT_ERROR).passed


def test_only_zeros_match_zeros():
    zeros = torch.zeros(4, 4)
    assert compare(zeros, zeros, zeros).passed and compare(zeros[:0], zeros[:0], zeros[:0]).passed
    assert not compare(zeros + 1e-30, zeros, zeros).passed


def test_shapes_are_not_broadcast(truth):
    with pytest.raises(ValueError, match="the truth is"):
        compare(truth[:1], truth, truth)


def test_the_error_is_relative_and_in_frobenius_norm():
    assert relative_error(torch.tensor([[3.0], [5.0]]), torch.tensor([[3.0], [4.0]])) == pytest.approx(0.2)
