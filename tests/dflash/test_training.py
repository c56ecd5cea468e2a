"""The training objective, against the published one written out block by block."""

import math

import pytest
import torch
import torch.nn.functional as F
from drafters import SECOND, random_drafter, random_target
from machine import DEVICE

from logitless.dflash.objective import block_loss, draw_anchors
from logitless.dflash.target import Texts, passages
from logitless.dflash.training import spread_taps


def written_out(drafter, target, texts, taps, starts):
    config, selector = drafter.config, drafter.candidate_selector
    main, listed = [], []
    for text, (tokens, length) in enumerate(zip(*texts, strict=True)):
        for start in starts[text]:
            seen = drafter.keys_and_values(taps[None, text, :start], torch.arange(start, device=DEVICE)[None])
            rows = drafter(seen, target.embedding, tokens[start].view(1, 1), start.view(1, 1))[0, 0]
            for j in range(1, min(config.block_size, length - start)):
                logits = 3 * torch.tanh(0.5 * (target.weight @ rows[j] + target.bias) / 3)
                label, weight = tokens[start + j], math.exp(-(j - 1) / 4)
                main.append((weight, F.cross_entropy(logits, label)))
                if selector and label in (best := logits.topk(config.selector_top_k).indices):
                    wanted = selector.predecessor_codebook[tokens[start + j - 1]]
                    wanted = wanted * (selector.hidden_projection.weight @ rows[j])
                    scores = logits[best] + selector.successor_codebook[best] @ wanted
                    listed.append((weight, F.cross_entropy(scores, (best == label).nonzero()[0, 0])))
    assert 0 < len(listed) < len(main) or not selector
    return sum(sum(w * x for w, x in terms) / sum(w for w, _ in terms) for terms in (main, listed) if terms)


@pytest.mark.parametrize("changes", [{}, SECOND], ids=["first", "second"])
def test_loss_and_gradients(changes):
    torch.manual_seed(0)
    shaping = {"output_multiplier": 0.5, "final_logit_softcapping": 3.0}
    drafter = random_drafter(vocab_size=11, block_size=8, **shaping | changes).requires_grad_()
    target = random_target(drafter.config, bias=True)
    texts = Texts(torch.randint(11, (2, 16), device=DEVICE), torch.tensor([16, 9], device=DEVICE))
    problem = drafter, target, texts, torch.randn(2, 16, 128, device=DEVICE)
    starts = torch.tensor([[3, 14, 4], [7, 2, 12]], device=DEVICE)
    losses = block_loss(*problem, starts).loss, written_out(*problem, starts)
    torch.testing.assert_close(*losses)
    gradients = (torch.autograd.grad(loss, list(drafter.parameters())) for loss in losses)
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)


def test_anchors_are_distinct_and_in_the_targets_own_text():
    texts = Texts(torch.zeros(2, 30), torch.tensor([30, 8]))
    long, short = draw_anchors(texts, 4, 6, torch.Generator().manual_seed(0)).tolist()
    assert len(set(long)) == 6 and set(long) <= set(range(4, 29))
    assert set(short[:3]) == {4, 5, 6}
    assert draw_anchors(texts, 4, 99, torch.Generator()).shape == (2, 25)


def test_passages_repeat_only_when_the_text_runs_out():
    drawn = passages(torch.arange(10), 9, 4, seed=0)
    assert sorted(drawn[:7, 0].tolist()) == list(range(7)) and (drawn.diff() == 1).all()


def test_default_taps():
    assert spread_taps(36, 5) == (1, 9, 17, 25, 33)  # those of Qwen3-8B's published drafter
    assert (spread_taps(6, 3), spread_taps(2, 3)) == ((0, 2, 4), (0,))
