"""Every option of `linear_cross_entropy`, on every engine and dtype."""

import random

import pytest
import torch
from judging import check, dense_routes, on_engines
from problems import batched, biased, class_weighted, ignoring, peaked

rare_build = pytest.mark.rare_build


def everything(problem):
    problem = batched(class_weighted(biased(ignoring(problem))), 3)
    return problem | {"logit_scale": 0.8, "softcap": 12.0, "shift": 1, "z_loss": 0.01}


OPTIONS = [
    pytest.param(lambda p: p, id="defaults"),
    pytest.param(lambda p: ignoring(p) | {"reduction": "sum"}, id="sum"),
    pytest.param(lambda p: ignoring(p) | {"reduction": "none"}, id="per token, first label ignored"),
    pytest.param(lambda p: ignoring(p, ignore_index=3) | {"ignore_index": 3}, id="an entry as ignore_index"),
    pytest.param(lambda p: batched(p, 3) | {"shift": 2, "reduction": "none"}, id="shift"),
    pytest.param(lambda p: p | {"logit_scale": 0.6}, id="logit_scale"),
    pytest.param(lambda p: p | {"weight": -p["weight"], "logit_scale": -1.2}, id="negative logit_scale"),
    pytest.param(lambda p: ignoring(p) | {"z_loss": 0.02}, id="z_loss"),
    pytest.param(lambda p: class_weighted(ignoring(p)), id="class_weight"),
    pytest.param(biased, id="bias"),
    pytest.param(lambda p: p | {"bias": biased(p)["bias"], "softcap": 30.0}, id="bias and softcap"),
    pytest.param(lambda p: p | {"softcap": 10.0}, id="softcap", marks=rare_build),
    pytest.param(everything, id="all but smoothing"),
]


@pytest.mark.parametrize("apply", OPTIONS)
def test_option(engine, apply):
    check(engine, apply(peaked()))


@pytest.mark.parametrize("smoothing", [0.1, 1.0])
def test_label_smoothing_runs_densely(engine, smoothing):
    problem = class_weighted(ignoring(peaked())) | {"label_smoothing": smoothing}
    check(engine, problem, served_by="dense" if engine == "screened" else engine)


@on_engines("portable", "dense")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "loaded", [False, pytest.param(True, marks=rare_build)], ids=["plain", "all options"]
)
def test_dtype(engine, dtype, loaded):
    problem = peaked(dtype=dtype)
    if loaded:
        problem = everything(problem) | {"label_smoothing": 0.1}
    check(engine, problem, served_by="portable" if dtype == torch.float32 else engine)


@pytest.mark.parametrize(
    "frozen",
    [("weight", "bias"), ("hidden",), pytest.param(("hidden", "weight"), marks=rare_build)],
    ids="+".join,
)
def test_frozen_inputs_leave_the_other_gradients_right(engine, frozen):
    check(engine, biased(ignoring(peaked())), frozen=frozen)


@on_engines("portable")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8], ids=str)
def test_narrow_labels(engine, dtype):
    problem = batched(peaked(vocab=200), 3)
    check(engine, problem | {"labels": problem["labels"].to(dtype), "shift": 1})


@on_engines("portable", "dense")
def test_a_scale_of_zero_makes_every_entry_equally_likely(engine):
    check(engine, peaked() | {"logit_scale": 0.0})


# Tokens, the workspace in MiB for each engine, the reduction and the steps that the route takes.
ROUTES = {
    "whole": (300, {"portable": None, "dense": 64}, "none", ["whole"]),
    "early": (810, {"portable": 6.0, "dense": 2.7}, "mean", ["early"]),
    "one sweep": (300, {"portable": 0.7, "dense": 0.5}, "none", ["recomputed", "sweep"]),
    "two sweeps": (600, {"portable": 0.3, "dense": 0.3}, "sum", ["recomputed", "sweep", "sweep"]),
}


@on_engines("portable", "dense")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("variant", ["plain", "float16", pytest.param("all options", marks=rare_build)])
def test_dense_route(engine, route, variant):
    tokens, workspaces, reduction, steps = ROUTES[route]
    problem = peaked(tokens, dtype=torch.float16 if variant == "float16" else torch.bfloat16)
    problem = (
        everything(problem) | {"label_smoothing": 0.1} if variant == "all options" else ignoring(problem)
    )
    # The portable path keeps the cap's slope beside the logits.
    slack = 1.5 if (engine, variant, route) == ("portable", "all options", "early") else 1
    problem |= {"workspace_mib": workspaces[engine] and workspaces[engine] * slack, "reduction": reduction}
    with dense_routes() as taken:
        check(engine, problem)
    assert taken[:3] == steps


@on_engines("screened")
def test_the_screen_works_in_slices_of_a_small_workspace(engine):
    check(engine, ignoring(peaked(vocab=2500)) | {"workspace_mib": 0.7})


def random_problem(engine, seed):
    draw = random.Random(f"{engine} {seed}")
    dtypes = {"portable": [torch.bfloat16, torch.float16, torch.float32]}.get(engine, [torch.bfloat16])
    dim = draw.randint(8, 130) if engine == "portable" else 16 * draw.randint(2, 9)
    vocab = draw.randint(1024, 1600) if engine == "screened" else draw.randint(20, 900)
    rows = draw.randint(1, 3)
    problem = peaked(rows * draw.randint(40, 100), dim, vocab, dtype=draw.choice(dtypes), seed=seed)
    problem = ignoring(problem, slice(draw.randrange(5), None, draw.randint(2, 40)))
    problem = batched(class_weighted(problem) if draw.random() < 0.3 else problem, rows)
    if draw.random() < 0.5:
        problem = biased(problem) | {"softcap": draw.choice([None, 8.0, 30.0])}
    elif engine != "screened":
        problem["label_smoothing"] = draw.choice([0.0, 0.1])
    return problem | {
        "reduction": draw.choice(["mean", "sum", "none"]),
        "shift": draw.randint(0, 2),
        "logit_scale": draw.choice([1.0, draw.uniform(0.5, 1.5)]),
        "z_loss": draw.choice([0.0, 1e-3]),
        "workspace_mib": draw.choice([None, 1.0 if engine == "screened" else 0.2]),
    }


@pytest.mark.parametrize(
    ("engine", "seed"),
    [
        (name, seed)
        for name, count in {"portable": 40, "dense": 12, "screened": 4}.items()
        for seed in range(count)
    ],
    indirect=["engine"],
)
def test_random_shapes_and_options(engine, seed):
    check(engine, random_problem(engine, seed))
