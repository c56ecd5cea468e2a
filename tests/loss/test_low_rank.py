"""A low-rank term beside the head, as LoRA adds."""

import pytest
import torch
from judging import call, check, on_engines
from problems import adapted, batched, biased, ignoring, peaked

from logitless import linear_cross_entropy, linear_log_probs


@pytest.mark.parametrize("frozen", [(), ("weight",)], ids=["trained", "frozen"])
def test_cross_entropy(engine, frozen):
    served_by = "dense" if engine == "screened" else engine
    check(engine, adapted(batched(ignoring(peaked()), 3)) | {"shift": 1}, frozen=frozen, served_by=served_by)


@on_engines("portable", "dense")
@pytest.mark.parametrize(("tokens", "workspace_mib"), [(800, 2.5), (300, 0.3)], ids=["early", "recomputed"])
def test_in_a_tight_workspace(engine, tokens, workspace_mib):
    problem = adapted(ignoring(peaked(tokens, vocab=400 if engine == "portable" else 1100)))
    check(engine, problem | {"workspace_mib": workspace_mib}, frozen=["weight"])


@on_engines("portable", "dense")
@pytest.mark.parametrize("only", ["features", "up"])
def test_one_half_may_train_alone(engine, only):
    check(engine, adapted(peaked()), frozen={"hidden", "weight", "features", "up"} - {only})


@on_engines("portable", pytest.param("dense", marks=pytest.mark.rare_build))
@pytest.mark.parametrize("rank", [1, 8, 100])
def test_log_probs_with_all_options_at_any_rank(engine, rank):
    problem = adapted(biased(ignoring(peaked())), rank) | {"logit_scale": 0.8, "softcap": 12.0}
    check(engine, problem | {"temperature": 0.7, "entropy": True}, op="log_probs")


@pytest.mark.parametrize("op", [linear_cross_entropy, linear_log_probs])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("features", lambda features: features[:3]),
        ("features", lambda features: features[:, :3]),
        ("features", lambda features: features.to("meta")),
        ("up", lambda up: up[:3]),
        ("up", torch.flatten),
        ("up", lambda up: None),
    ],
)
def test_mismatched_halves_are_named(op, name, change):
    problem = adapted(peaked(4))
    with pytest.raises((ValueError, TypeError), match=r"^low_rank"):
        call(op, problem | {name: change(problem[name])})
