"""The screened engine on inputs built to break it, and on those it is meant for."""

import pytest
import torch
from judging import assert_same_bits, cast, check, dense_routes, on_engines, outcome
from machine import DEVICE
from problems import DIM, TOKENS, flat, ignoring, masked, normal, peaked

from logitless import linear_cross_entropy
from logitless.loss import reference
from logitless.loss.record import record_engines
from logitless.verify.rule import relative_error

pytestmark = on_engines("screened")

VOCAB = 2500  # most of it beyond the likeliest entries, which are never screened


def ordinary(**options):
    return peaked(vocab=VOCAB, **options)


def nearly_converged():
    problem = ordinary(spread=1.5)
    problem["labels"] = torch.arange(TOKENS, device=DEVICE) * 13
    rows = problem["weight"][problem["labels"]].float()
    return problem | {"hidden": (19 * rows / rows.square().sum(1, keepdim=True)).bfloat16()}


def outlier_channels():
    problem = ordinary()
    problem["hidden"][:, :2] *= 64
    problem["weight"][:, :2] /= 64
    problem["hidden"][:, 2] /= 64
    problem["weight"][:, 2] *= 64
    return problem


def outlier_tokens_and_rows():
    problem = ordinary()
    problem["hidden"][77] *= 8
    problem["weight"][1234] *= 8
    return problem


def duplicate_rows():
    problem = ordinary()
    return problem | {"weight": problem["weight"][:50].repeat(VOCAB // 50, 1)}


def duplicate_tokens():
    problem = ordinary()
    return problem | {"hidden": problem["hidden"][:1].repeat(TOKENS, 1)}


def common_offset():
    """Every logit of a token moves by the same amount, of about a hundred."""
    problem = ordinary()
    return problem | {"weight": problem["weight"] + (100 / DIM**0.5 * normal(DIM, seed=7)).bfloat16()}


HOSTILE = [
    pytest.param(lambda: flat(vocab=VOCAB), id="flat"),
    nearly_converged,
    outlier_channels,
    outlier_tokens_and_rows,
    duplicate_rows,
    duplicate_tokens,
    common_offset,
    pytest.param(lambda: masked(ordinary()), id="masked"),
]


@pytest.mark.parametrize("build", HOSTILE)
def test_hostile_inputs(engine, build):
    check(engine, build() | {"reduction": "none"}, upstream={"loss": torch.ones(TOKENS, device=DEVICE)})


@pytest.mark.parametrize("others", [0.0, 1e-4])
def test_one_token_carries_all_the_upstream_weight(engine, others):
    upstream = torch.full((TOKENS,), others, device=DEVICE)
    upstream[131] = 1
    check(engine, ordinary() | {"reduction": "none"}, upstream={"loss": upstream})


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_upstream_gradients_of_any_size(engine, size):
    check(engine, peaked(60), upstream={"loss": torch.tensor(size, device=DEVICE)})


def test_logits_too_wide_for_int8_run_densely(engine):
    problem = peaked(spread=40.0)
    check(engine, problem | {"labels": problem["labels"].roll(1)}, served_by="dense")


@pytest.mark.parametrize("frozen", [(), ("weight",)], ids=["trained", "frozen"])
def test_ordinary_inputs_are_screened_in_backward_too(engine, frozen):
    with dense_routes() as steps:
        check(engine, ignoring(ordinary()) | {"reduction": "none"}, frozen=frozen)
    assert steps == []


def test_the_drawn_gradients_are_unbiased(engine):
    """Draws follow a hash of the inputs, so reordering the tokens draws afresh for the same gradients."""
    problem, draws = peaked(200, vocab=VOCAB, spread=3.0), 6
    truth = outcome(reference.cross_entropy, cast(problem, torch.float64))
    seen = {"hidden": [], "weight": []}
    for seed in range(draws):
        order = normal(200, seed=seed).argsort()
        shuffled = problem | {name: problem[name][order] for name in ("hidden", "labels")}
        # A different scale each time, so that roundings to bfloat16 differ too.
        scale = torch.tensor(1 + seed / 11, device=DEVICE)
        ours = outcome(
            linear_cross_entropy, shuffled | {"method": "screened"}, upstream={"loss": 0.7 * scale}
        )
        seen["hidden"].append(ours["hidden"][order.argsort()].double() / scale)
        seen["weight"].append(ours["weight"].double() / scale)
    for name, gradients in seen.items():
        typical = sum(relative_error(gradient, truth[name]) for gradient in gradients) / draws
        assert relative_error(sum(gradients) / draws, truth[name]) < 1.4 * typical / draws**0.5, name


def test_rows_that_no_token_favours_still_get_their_gradient(engine):
    """Adam scales each row up to full size, so faint rows matter although no norm shows them."""
    problem = ordinary()
    ours = outcome(linear_cross_entropy, problem | {"method": "screened"})["weight"].double()
    truth = outcome(reference.cross_entropy, cast(problem, torch.float64))["weight"]
    faint = truth.norm(dim=1).argsort()[: VOCAB // 4]
    assert torch.cosine_similarity(ours[faint], truth[faint], eps=1e-30).median() > 0.9


@pytest.mark.gpu
@pytest.mark.parametrize(("spread", "expected"), [(0.1, "dense"), (7.0, "screened")])
def test_auto_screens_large_peaked_inputs_only(engine, spread, expected):
    if expected == "screened" and torch.cuda.get_device_capability()[0] == 10:
        pytest.skip("Triton's int8 product is no faster on this GPU")
    generator = torch.Generator(DEVICE).manual_seed(0)
    hidden, weight = (torch.randn(rows, 2048, generator=generator, device=DEVICE) for rows in (8192, 131072))
    weight *= spread / 2048**0.5
    weight[4096:] /= 4  # as in real heads, most entries are never likely
    labels = (hidden @ weight[:4096].T + 3 * normal(1, 4096)).argmax(1)
    problem = {"hidden": hidden.bfloat16(), "weight": weight.bfloat16(), "labels": labels}
    del hidden, weight
    with record_engines() as engines:
        ours = outcome(linear_cross_entropy, problem)
    assert engines == [expected]
    dense = outcome(linear_cross_entropy, problem | {"method": "dense"})
    assert max(relative_error(ours[name], dense[name]) for name in ours) < 0.011
    del problem, ours, dense
    torch.cuda.empty_cache()


def test_auto_leaves_small_inputs_dense(engine):
    check(engine, peaked() | {"method": "auto"}, served_by="dense")


def test_lists_that_outgrow_the_workspace_are_written_in_batches(engine, monkeypatch):
    problem = ordinary(spread=3.0) | {"method": "screened"}
    roomy = outcome(linear_cross_entropy, problem)
    monkeypatch.setattr("logitless.loss.screened.gradients.LIST_PIECE_BYTES", 2**20 * 3 // 4)
    with dense_routes() as steps:
        assert_same_bits(roomy, outcome(linear_cross_entropy, problem))
    assert steps == []


def test_an_unlikely_entry_that_overflows_the_screen_is_repaired(engine):
    problem = ordinary()
    unused = next(entry for entry in range(VOCAB) if entry not in problem["labels"])
    problem["hidden"][:, :72] += 1
    problem["hidden"][78, :72] -= 2
    problem["weight"][unused, :72], problem["weight"][unused, 72:] = -2, 0
    check(engine, problem)
