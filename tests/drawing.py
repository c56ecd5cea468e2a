"""What the tests of draws share."""

import pytest
import torch
from judging import poisoned_buffers
from machine import DEVICE

from logitless.sampling import reference
from logitless.sampling.options import checked_options

FILTERS = {
    "greedy": {"temperature": 0},
    "plain": {"temperature": 0.8},
    "top-k": {"top_k": 7, "temperature": 2.0},
    "top-p": {"top_p": 0.6, "temperature": 1.5},
    "min-p": {"min_p": 0.1, "temperature": 1.5},
    "all": {"top_k": 12, "top_p": 0.8, "min_p": 0.05, "temperature": 2.0},
}
each_filter = pytest.mark.parametrize("filters", FILTERS.values(), ids=FILTERS)


@pytest.fixture
def path(path):
    with poisoned_buffers():
        yield path


def normal(*shape, seed=0, dtype=torch.float32, spread=1.0):
    return (torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * spread).to(DEVICE, dtype)


def options_for(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=0, step=0):
    return checked_options(rows.shape[:1], rows.device, temperature, top_k, top_p, min_p, seed, step)


def defined(logits, **options):
    return reference.draw(logits, options_for(logits, **options))


def mixed(rows):
    """Every filter, a row each in turn."""
    defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    kinds = (list(FILTERS.values()) * rows)[:rows]
    return {name: [kind.get(name, value) for kind in kinds] for name, value in defaults.items()}


def assert_fits(tokens, probabilities):
    """Pearson's test at about one in a thousand, with the rare outcomes pooled."""
    counts = tokens.flatten().cpu().bincount(minlength=len(probabilities)).double()
    expected = probabilities.cpu().double() * tokens.numel()
    assert counts[expected == 0].sum() == 0
    rare = expected < 5
    counts, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    freedom = max(1, len(counts) - 1)
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 3.1 * (2 * freedom) ** 0.5 + 6
