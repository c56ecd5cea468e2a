"""Sizes at and between the tiles' edges, memory layouts, and offsets past 2^31."""

import pytest
import torch
from judging import assert_faithful, assert_passes, assert_same_bits, check, method_of, on_engines, outcome
from machine import DEVICE
from problems import TOKENS, batched, biased, ignoring, misaligned, normal, peaked, sliced, transposed

from logitless import linear_cross_entropy
from logitless.loss import reference
from logitless.loss.record import record_engines
from logitless.verify.rule import SCREENED_GRADIENT_ERROR


@pytest.mark.parametrize(
    "shape",
    [
        (1, 80, 1100),
        (128, 64, 1024),
        (129, 144, 1281),
        pytest.param((127, 37, 1025), marks=pytest.mark.rare_build),
        pytest.param((40, 72, 1279), marks=pytest.mark.rare_build),
    ],
    ids=str,
)
def test_sizes_around_a_tile(engine, shape):
    check(engine, peaked(*shape))


@on_engines("portable", "dense")
@pytest.mark.parametrize("vocab", [2, 17])
def test_a_tiny_vocabulary(engine, vocab):
    check(engine, peaked(vocab=vocab))


@on_engines("portable", "dense")
def test_a_vocabulary_of_one_has_nothing_to_learn(engine):
    ours = outcome(linear_cross_entropy, peaked(vocab=1))
    assert not any(value.any() for value in ours.values())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("case", ["no tokens", "all ignored", "shifted away"])
def test_without_a_counted_token_loss_and_gradients_are_zero(engine, reduction, case):
    problem = {
        "no tokens": peaked(0),
        "all ignored": ignoring(peaked(9), slice(None)),
        "shifted away": batched(peaked(9), 3) | {"shift": 4},
    }[case]
    problem = biased(problem) | {"reduction": reduction}
    ours = check(engine, problem, served_by="dense" if engine == "screened" else engine)
    assert not any(value.any() for value in ours.values())


@on_engines("portable", "dense")
@pytest.mark.parametrize("shape", [(), (2, 3, 4)], ids=str)
def test_any_number_of_leading_axes(engine, shape):
    problem = peaked(torch.Size(shape).numel())
    problem |= {"hidden": problem["hidden"].view(*shape, -1), "labels": problem["labels"].view(shape)}
    assert check(engine, problem | {"reduction": "none"})["loss"].shape == shape


def test_layout_changes_no_bit(engine):
    problem, upstream = biased(ignoring(peaked())), normal(TOKENS)

    def laid_out(layout):
        moved = {name: layout(tensor) for name, tensor in problem.items()}
        moved |= method_of(engine) | {"reduction": "none"}
        return outcome(linear_cross_entropy, moved, upstream={"loss": layout(upstream)})

    contiguous = laid_out(torch.clone)
    for layout in (transposed, sliced, misaligned):
        assert_same_bits(laid_out(layout), contiguous)


def test_a_broadcast_upstream_gradient(engine):
    check(engine, peaked() | {"reduction": "none"}, upstream={"loss": normal(1).expand(TOKENS)})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(engine):
    with torch.cuda.device(1):
        check(engine, peaked())
        assert torch.cuda.current_device() == 1


def _last_tokens_are_right(method, tokens, dim, vocab):
    """The last tokens alone get a gradient, so the reference needs no others."""
    last = peaked(256, dim, vocab) | {"reduction": "none"}
    problem = last | {
        "hidden": last["hidden"].repeat(tokens // 256, 1),
        "labels": last["labels"].repeat(tokens // 256),
    }
    upstream = torch.zeros(tokens, device=DEVICE)
    upstream[-256:] = normal(256)
    with record_engines() as engines:
        ours = outcome(
            linear_cross_entropy,
            problem | {"method": method, "workspace_mib": 8192},
            upstream={"loss": upstream},
        )
    assert engines == [method] and not ours["hidden"][:-256].any()
    ours |= {name: ours[name][-256:] for name in ("loss", "hidden")}
    assert_faithful(ours, last, screened=method == "screened", upstream={"loss": upstream[-256:]})


def _last_entries_are_right(method, dim, vocab):
    """All other rows are zero. Float32 stands in for float64, which would not fit."""
    problem = peaked(256, dim, 2048, spread=6.0) | {"reduction": "none"}
    problem["weight"] = torch.nn.functional.pad(problem["weight"], (0, 0, vocab - 2048, 0))
    problem["labels"] += vocab - 2048

    def last_rows(op, dtype, **options):
        whole = outcome(
            op, problem | {name: problem[name].to(dtype) for name in ("hidden", "weight")} | options
        )
        return whole | {"weight": whole["weight"][-2048:].clone()}

    with record_engines() as engines:
        ours = last_rows(linear_cross_entropy, torch.bfloat16, method=method)
    assert engines == [method]
    stock, truth = (last_rows(reference.cross_entropy, dtype) for dtype in (torch.bfloat16, torch.float32))
    for name in ours:
        limit = SCREENED_GRADIENT_ERROR if method == "screened" and name != "loss" else None
        assert_passes(name, ours[name], stock[name], truth[name], limit=limit)


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
def test_offsets_past_two_to_the_31():
    """One test, so that parallel workers never hold several such inputs at once."""
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    for method in ("dense", "screened"):
        for run, *sizes in (
            (_last_tokens_are_right, 8192 + 256, 80, 2**18),  # the logits
            (_last_tokens_are_right, 2**18 + 256, 8192, 1100),  # the hidden states
            (_last_entries_are_right, 8192, 2**18 + 2048),  # the head
        ):
            try:
                run(method, *sizes)
            finally:
                torch.cuda.empty_cache()
