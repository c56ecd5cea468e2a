"""A pretrained head on real text, whose outliers and offsets no generator imitates."""

import pytest
import torch
from judging import cast, check, dense_routes, method_of, on_engines, outcome
from machine import DEVICE

from logitless import linear_log_probs
from logitless.bench import heads
from logitless.bench.text import read_text
from logitless.loss import reference
from logitless.verify.rule import relative_error

pytestmark = pytest.mark.hub

TOKENS, VOCAB = 160, 3000


@pytest.fixture(scope="module")
def real():
    """The labels' rows among the first, and commonest, entries of the vocabulary."""
    sample = heads.capture("HuggingFaceTB/SmolLM2-135M-Instruct", read_text(None), TOKENS, DEVICE)
    rows, ids = torch.cat([sample.labels, torch.arange(VOCAB, device=DEVICE)]).unique(return_inverse=True)
    return {
        "hidden": sample.hidden.bfloat16(),
        "weight": sample.weight[rows].bfloat16(),
        "labels": ids[:TOKENS],
    }


@on_engines("portable", "dense")
def test_the_dense_engine_is_as_accurate_as_stock(engine, real):
    check(engine, real | {"reduction": "none"})


@on_engines("screened")
def test_screened_gradients_are_within_stocks_error(engine, real):
    with dense_routes() as steps:
        ours = check(engine, real)
    assert steps == []
    stock, truth = (outcome(reference.cross_entropy, p) for p in (real, cast(real, torch.float64)))
    for name in ("hidden", "weight"):
        assert relative_error(ours[name], truth[name]) <= relative_error(stock[name], truth[name]), name


def test_rebatching_hardly_moves_log_probabilities(engine, real):
    def log_probs(tokens):
        hidden, weight, labels = real.values()
        return linear_log_probs(hidden[tokens], weight, labels[tokens], **method_of(engine)).log_probs

    order = torch.arange(TOKENS, device=DEVICE) * 7 % TOKENS
    rebatched = torch.cat([log_probs(part) for part in order.split([37, TOKENS - 37])])
    assert (rebatched - log_probs(slice(None))[order]).square().mean().sqrt() < 1e-3
