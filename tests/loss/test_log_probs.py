"""`linear_log_probs`: its four results and their gradients, on every engine."""

from functools import partial

import pytest
import torch
from judging import assert_same_bits, call, check, dense_routes, method_of, on_engines, outcome, trainable
from machine import DEVICE, GPU
from problems import TOKENS, batched, biased, flat, ignoring, masked, normal, peaked

from logitless import linear_cross_entropy, linear_log_probs

check_log_probs = partial(check, op="log_probs")
ENTROPY = {"entropy": True}


def certain():
    """Labels whose probability runs from nearly one to one within float32."""
    problem = peaked(spread=1.5)
    rows = problem["weight"][problem["labels"]].float()
    margins = torch.linspace(15, 40, TOKENS, device=DEVICE)[:, None]
    return problem | {"hidden": (margins * rows / rows.square().sum(1, keepdim=True)).bfloat16()}


def test_without_entropy(engine):
    assert check_log_probs(engine, ignoring(peaked())).keys() == {
        "log_probs",
        "lse",
        "argmax",
        "hidden",
        "weight",
    }


@pytest.mark.parametrize("result", ["log_probs", "entropy", "lse"])
def test_each_result_is_differentiable_alone(engine, result):
    check_log_probs(engine, ignoring(peaked()) | ENTROPY, upstream={result: normal(TOKENS)})


@pytest.mark.parametrize("temperature", [0.6, 2.5])
def test_temperature(engine, temperature):
    check_log_probs(engine, peaked() | ENTROPY | {"temperature": temperature})


@pytest.mark.rare_build
def test_all_options(engine):
    problem = batched(biased(ignoring(peaked(), ignore_index=-1)), 3) | {"ignore_index": -1, "shift": 1}
    check_log_probs(engine, problem | ENTROPY | {"logit_scale": 0.8, "softcap": 12.0, "temperature": 0.7})


@on_engines("portable", pytest.param("dense", marks=pytest.mark.rare_build))
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_dtype(engine, dtype):
    served_by = "portable" if dtype == torch.float32 else engine
    check_log_probs(engine, ignoring(peaked(dtype=dtype)) | ENTROPY, served_by=served_by)


@on_engines("portable", "dense")
def test_a_tight_workspace(engine):
    check_log_probs(engine, ignoring(peaked(300)) | ENTROPY | {"workspace_mib": 0.3})


def test_a_frozen_head(engine):
    check_log_probs(engine, peaked() | ENTROPY, frozen=["weight"])


@pytest.mark.parametrize(
    "build",
    [flat, certain, pytest.param(lambda: masked(peaked()), id="masked", marks=pytest.mark.rare_build)],
)
def test_extreme_distributions(engine, build):
    ours = check_log_probs(engine, build() | ENTROPY)
    assert (ours["log_probs"] <= 0).all() and (ours["entropy"] >= 0).all()


@on_engines("screened")
def test_logged_entropy_leaves_backward_screened(engine):
    with dense_routes() as steps:
        check_log_probs(engine, peaked(vocab=2500) | ENTROPY, upstream={"log_probs": normal(TOKENS)})
    assert steps == []


@pytest.mark.parametrize("tokens", [0, 9])
def test_ignored_tokens_have_zeros_and_no_argmax(engine, tokens):
    problem = ignoring(peaked(tokens), slice(None)) | ENTROPY | method_of(engine)
    ours = outcome(linear_log_probs, problem)
    assert ours.pop("argmax").tolist() == [-1] * tokens
    assert not any(value.any() for value in ours.values())


@pytest.mark.parametrize(
    ("engine", "workspace_mib"),
    [("portable", None), ("portable", 0.3), ("dense", None), ("dense", 0.3), ("screened", None)],
    indirect=["engine"],
)
def test_the_same_bits_with_and_without_gradients(engine, workspace_mib):
    problem = ignoring(peaked()) | ENTROPY | method_of(engine) | {"workspace_mib": workspace_mib}
    plain = call(linear_log_probs, problem)
    for frozen in ((), ("weight",)):
        assert_same_bits(call(linear_log_probs, trainable(problem, frozen)), plain)


@pytest.mark.parametrize("label", ["first", "last", "neither"])
def test_a_tied_argmax_is_the_lowest_id(engine, label):
    """Each token's best row has copies in its own tile and in others, and one of them may be the label."""
    problem = peaked(40, vocab=2500, spread=2.0)
    copies = 10 + 5 * torch.arange(40, device=DEVICE) + torch.tensor([[0], [1], [700], [2200]], device=DEVICE)
    # Small integers make every sum exact, in whatever order it is taken.
    hidden = normal(40, 80).sign()
    problem["weight"][copies] = (hidden / 8).bfloat16()
    labels = {"first": copies[0], "last": copies[-1], "neither": copies[0] + 2}[label]
    problem |= {"hidden": hidden.bfloat16(), "labels": labels} | ENTROPY | method_of(engine)
    assert torch.equal(linear_log_probs(**problem).argmax, copies[0])


@on_engines("portable", "dense")
def test_log_probabilities_are_minus_the_cross_entropy(engine):
    problem = ignoring(peaked())
    torch.testing.assert_close(
        linear_log_probs(**problem).log_probs, -linear_cross_entropy(**problem, reduction="none")
    )


@on_engines("portable")
def test_a_full_graph_changes_no_bit(engine):
    torch.compiler.reset()
    problem = batched(ignoring(peaked(60)), 3) | ENTROPY | {"temperature": 0.7, "shift": 1}
    compiled = torch.compile(linear_log_probs, fullgraph=True, backend="inductor" if GPU else "aot_eager")
    assert_same_bits(outcome(compiled, problem), outcome(linear_log_probs, problem))


@pytest.mark.parametrize("temperature", [0.0, -1.0, torch.inf, torch.nan])
def test_a_bad_temperature_is_named(temperature):
    with pytest.raises(ValueError, match=r"^temperature"):
        linear_log_probs(**peaked(4), temperature=temperature)
