"""Candidates and the selector's walk, on the portable path and in Triton."""

import random

import pytest
import torch
from drafters import SECOND, random_drafter, random_target
from drawing import normal
from judging import poisoned_buffers
from machine import DEVICE

from logitless.dflash import choice_reference, choice_selftest
from logitless.dflash.choice import Chooser
from logitless.dflash.choice_reference import Candidates
from logitless.dflash.layers import Selector


@pytest.fixture(params=["portable", "triton"])
def path(request):
    if request.param == "portable":
        return choice_reference
    request.getfixturevalue("gated_kernels")
    return pytest.importorskip("logitless.dflash.choice_kernels")


@pytest.mark.parametrize(("vocab", "count"), [(5, 5), (129, 1), (1000, 3), (4099, 16)])
def test_candidates_are_a_stable_sort(path, vocab, count):
    products = normal(4, vocab + 3).mul(2).round()[:, :vocab]  # many ties, and zeros of both signs
    products[1, -count:] = 20  # all in the last chunk
    products[2, 1:] = -torch.inf
    products[3] = -products[3].abs()
    for bias in (None, normal(vocab, seed=1).round().bfloat16()):
        with poisoned_buffers():
            best = path.best_candidates(products, bias, count)
        expected = (products if bias is None else products + bias).cpu().sort(descending=True, stable=True)
        assert torch.equal(best.tokens.cpu(), expected.indices[:, :count])
        assert torch.equal(best.logits.cpu(), expected.values[:, :count])


@pytest.mark.parametrize("seed", range(3))
def test_the_walk_follows_the_formula(path, seed):
    draw = random.Random(seed).randint
    batch, rows, count, rank, vocab = draw(1, 3), draw(1, 7), draw(2, 9), draw(1, 40), 50
    selector = Selector(vocab, 1, rank).requires_grad_(False).to(DEVICE)
    before, after = selector.predecessor_codebook, selector.successor_codebook
    before.data, after.data = normal(2, vocab, rank, seed=seed)
    tokens = normal(batch, rows, vocab).topk(count).indices
    logits, noise = normal(2, batch, rows, count, seed=7)
    projected, anchors = normal(batch, rows, rank, seed=8), torch.arange(2 * batch, device=DEVICE)[::2]
    with poisoned_buffers():
        drafts = path.walk(selector, projected, anchors, Candidates(tokens, logits), noise)
    previous = torch.cat([anchors[:, None], drafts.tokens[:, :-1]], 1)
    scores = logits + (before[previous][:, :, None] * projected[:, :, None] * after[tokens]).sum(3)
    torch.testing.assert_close(drafts.scores, scores, atol=1e-4, rtol=0)
    assert torch.equal(drafts.tokens, tokens.gather(2, (scores + noise).argmax(2, keepdim=True))[..., 0])


def chooser_and_rows(dtype=torch.bfloat16, changes=SECOND, **options):
    drafter = random_drafter(**changes)
    target = random_target(drafter.config, dtype=dtype)
    drafter = drafter.beside(target)
    rows = normal(3, drafter.config.block_size, drafter.config.hidden_size).to(drafter.dtype)
    return Chooser(drafter, target, **options), rows, torch.tensor([1, 2, 3], device=DEVICE)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_row_shows_and_spares_other_sequences(path, poison):
    changes = SECOND | {"final_logit_softcapping": 5.0}
    chooser, rows, anchors = chooser_and_rows(changes=changes, portable=path is choice_reference)
    assert chooser._path is path
    good = chooser(rows, anchors)
    rows[1, 2, 0] = poison
    drafts, finite = chooser(rows, anchors), chooser.candidates(rows).logits[..., 0].isfinite()
    assert (~finite).nonzero().tolist() == [[1, 1]]
    assert torch.equal(drafts[::2], good[::2]) and 0 <= drafts.min() <= drafts.max() < 211


def test_a_shortlist_keeps_ids_and_order():
    whole, rows, _ = chooser_and_rows(torch.float32, {}, count=211)
    short = chooser_and_rows(torch.float32, {}, count=2, head_rows=40)[0]
    ranked = whole.candidates(rows).tokens
    assert torch.equal(short.candidates(rows).tokens, ranked[ranked < 40].view(3, -1, 40)[..., :2])
    with pytest.raises(ValueError, match="4 to 211 rows, not 3"):
        chooser_and_rows(head_rows=3)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.02), (4, 0.12)])
def test_a_low_bit_head_is_close(bits, error):
    (whole, rows, _), packed = chooser_and_rows(), chooser_and_rows(bits=bits)[0]
    truth = whole.products(rows[0])
    assert 0 < (packed.products(rows[0]) - truth).norm() < error * truth.norm()


def test_noise_decides_without_a_selector():
    chooser, rows, anchors = chooser_and_rows(torch.float32, {}, count=3)
    candidates = chooser.candidates(rows)
    noise = torch.tensor([0, 0, 99.0], device=DEVICE).expand_as(candidates.logits)
    assert torch.equal(chooser.walk(rows, anchors, candidates, noise).tokens, candidates.tokens[..., 2])


@pytest.mark.parametrize("fault", [None, "dropped chunk", "dropped selector"])
def test_the_self_test_rejects_faults(gated_kernels, monkeypatch, fault):
    from logitless.dflash import choice_kernels

    best, walk = choice_kernels.best_candidates, choice_kernels.walk
    if fault == "dropped chunk":
        monkeypatch.setattr(choice_kernels, "best_candidates", lambda x, *rest: best(x[:, :256], *rest))
    if fault == "dropped selector":
        monkeypatch.setattr(choice_kernels, "walk", lambda selector, x, *rest: walk(selector, 0 * x, *rest))
    results = choice_selftest.self_test("", choice_selftest.Variant(DEVICE, torch.bfloat16, 300, 4, 32))
    assert all(result.passed for result in results.values()) == (fault is None)
