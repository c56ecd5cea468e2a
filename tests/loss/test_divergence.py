"""`linear_divergence` between a student and a teacher."""

from functools import partial

import pytest
import torch
from judging import assert_faithful, assert_same_bits, on_engines, outcome, poisoned_buffers, trainable
from machine import DEVICE, GPU
from problems import TOKENS, VOCAB, batched, biased, masked, normal, peaked, taught, transposed

from logitless import linear_divergence
from logitless.bench.memory import peak_bytes
from logitless.loss import reference
from logitless.loss.record import record_engines

dense_engines = on_engines("portable", "dense")
betas = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])


def reduced_reference(reduction="none", **problem):
    each = reference.divergence(**problem)
    count = each.numel() if problem.get("mask") is None else problem["mask"].sum().clamp(min=1)
    return {"none": each, "sum": each.sum(), "mean": each.sum() / count}[reduction]


def check(engine, problem, **backward):
    with record_engines() as engines, poisoned_buffers():
        ours = outcome(linear_divergence, problem, **backward)
    assert engines == [engine] and (ours["loss"] >= 0).all()
    assert_faithful(ours, problem, mathematics=reduced_reference, **backward)
    return ours


def self_taught(problem):
    return taught(problem, problem["hidden"].shape[-1])


def most_tokens(*shape):
    return normal(*shape, seed=30) > -0.7


@dense_engines
@betas
@pytest.mark.parametrize("workspace_mib", [None, 0.3])
def test_a_teacher_of_another_width(engine, beta, workspace_mib):
    problem = taught(peaked()) | {"beta": beta, "mask": most_tokens(TOKENS)}
    check(engine, problem | {"workspace_mib": workspace_mib})


@on_engines("portable", pytest.param("dense", marks=pytest.mark.rare_build))
@betas
def test_each_side_has_its_own_bias_scale_and_cap(engine, beta):
    problem = taught(batched(biased(peaked()), 3)) | {"logit_scale": 0.8, "softcap": 12.0}
    problem |= {"teacher_bias": problem["bias"].flip(0), "teacher_logit_scale": 1.3, "teacher_softcap": 20.0}
    check(engine, problem | {"beta": beta, "temperature": 2.0, "mask": most_tokens(3, TOKENS // 3).long()})


@on_engines("portable", pytest.param("dense", marks=pytest.mark.rare_build))
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_dtype(engine, dtype):
    check("portable" if dtype == torch.float32 else engine, taught(peaked(dtype=dtype)) | {"beta": 0.5})


@on_engines("portable", pytest.param("dense", marks=pytest.mark.rare_build))
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_teacher_in_another_dtype(engine, dtype):
    problem = taught(peaked())
    check(engine, problem | {name: problem[name].to(dtype) for name in ("teacher_hidden", "teacher_weight")})


@dense_engines
@pytest.mark.parametrize(
    ("reduction", "tokens", "workspace_mib"), [("sum", TOKENS, None), ("mean", 1300, 4.0)]
)
def test_reductions_count_unmasked_tokens(engine, reduction, tokens, workspace_mib):
    problem = taught(peaked(tokens, vocab=300)) | {"mask": most_tokens(tokens), "reduction": reduction}
    check(engine, problem | {"workspace_mib": workspace_mib})


@dense_engines
@pytest.mark.parametrize("tokens", [0, 9])
def test_without_a_counted_token_everything_is_zero(engine, tokens):
    mask = torch.zeros(tokens, dtype=torch.bool, device=DEVICE)
    ours = check(engine, taught(peaked(tokens)) | {"mask": mask, "reduction": "mean"})
    assert not any(value.any() for value in ours.values())


@dense_engines
@betas
def test_a_student_equal_to_its_teacher_has_nothing_to_learn(engine, beta):
    ours = outcome(linear_divergence, self_taught(peaked()) | {"beta": beta})
    typical = outcome(reference.divergence, taught(peaked()) | {"beta": beta})
    assert ours["loss"].min() >= 0 and ours["loss"].max() < 1e-6
    for name in ("hidden", "weight"):
        assert ours[name].float().norm() < 1e-5 * typical[name].float().norm()


@dense_engines
@betas
def test_a_teacher_close_to_the_student_never_gives_a_negative(engine, beta):
    problem = self_taught(peaked()) | {"beta": beta}
    problem["teacher_hidden"] = problem["hidden"].clone()
    problem["teacher_hidden"][:, 0] *= 1 + 2**-7
    check(engine, problem)


@on_engines("portable", pytest.param("dense", marks=pytest.mark.rare_build))
@betas
def test_entries_that_both_sides_mask(engine, beta):
    problem = taught(masked(peaked()))
    check(engine, problem | {"teacher_bias": problem["bias"], "beta": beta})


@dense_engines
@pytest.mark.parametrize("name", ["hidden", "teacher_hidden"])
def test_nan_on_either_side_reaches_its_token(engine, name):
    problem = taught(peaked(20))
    problem[name][3, 5] = torch.nan
    assert linear_divergence(**problem).isnan().nonzero().tolist() == [[3]]


@dense_engines
def test_the_teacher_gets_no_gradient(engine):
    problem = trainable(taught(peaked(20)))
    teacher = [problem[name].requires_grad_() for name in ("teacher_hidden", "teacher_weight")]
    linear_divergence(**problem).sum().backward()
    assert problem["weight"].grad.any() and [tensor.grad for tensor in teacher] == [None, None]


@dense_engines
def test_layout_changes_no_bit(engine):
    problem = taught(peaked(40))
    strided = {name: transposed(tensor) for name, tensor in problem.items()}
    assert_same_bits(outcome(linear_divergence, strided), outcome(linear_divergence, problem))


@on_engines("portable", pytest.param("dense", marks=pytest.mark.gpu))
def test_neither_sides_logits_are_built_whole(engine):
    problem = taught(peaked(800)) | {"workspace_mib": 1}
    run = partial(outcome, linear_divergence, problem)
    if GPU:
        run()  # the self-test and cuBLAS allocate on first use
    assert (
        peak_bytes(run, DEVICE) - problem["hidden"].nbytes - problem["weight"].nbytes
        <= 2**20
        < 800 * VOCAB * 2
    )


@on_engines("portable")
def test_a_full_graph_changes_no_bit(engine):
    torch.compiler.reset()
    problem = taught(peaked(60)) | {"beta": 0.5, "temperature": 2.0, "mask": most_tokens(60)}
    compiled = torch.compile(linear_divergence, fullgraph=True, backend="inductor" if GPU else "aot_eager")
    assert_same_bits(outcome(compiled, problem), outcome(linear_divergence, problem))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("teacher_hidden", lambda hidden: hidden[:3]),
        ("teacher_hidden", lambda hidden: hidden[:, :3]),
        ("teacher_hidden", lambda hidden: hidden.to("meta")),
        ("teacher_weight", lambda weight: weight[:3]),
        ("teacher_bias", lambda _: normal(3)),
        ("teacher_softcap", lambda _: 0.0),
        ("teacher_logit_scale", lambda _: torch.inf),
        ("beta", lambda _: 1.5),
        ("temperature", lambda _: 0.0),
        ("mask", lambda _: most_tokens(3)),
        ("reduction", lambda _: "batchmean"),
    ],
)
def test_a_bad_argument_is_named(name, change):
    problem = taught(peaked(4))
    with pytest.raises(ValueError, match=f"^{name}"):
        linear_divergence(**problem | {name: change(problem.get(name))})
