"""The portable context, and which targets a drafter accepts."""

import dataclasses

import pytest
import torch
from drafters import SECOND, random_drafter, random_target, tiny_config
from machine import DEVICE

from logitless.dflash.choice import Chooser
from logitless.dflash.context import PortableContext, open_context
from logitless.dflash.storage import packed


def taps_for(drafter, batch, rows):
    shape = batch, rows, len(drafter.config.target_layer_ids) * drafter.config.hidden_size
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def test_rejected_rows_leave_no_trace():
    drafter = random_drafter(**SECOND)
    embedding, taps = random_target(drafter.config).embedding, taps_for(drafter, 2, 8)
    clean, used = (PortableContext(drafter, embedding, 2, 12) for _ in range(2))
    anchors, lengths, zeros = torch.tensor([[5, 6], [8, 3], [0, 0]], device=DEVICE)
    for context in (clean, used):
        context.add(taps, zeros)
    used.add(torch.full_like(taps[:, :4], torch.nan), lengths)
    assert torch.equal(used.block(anchors, lengths), clean.block(anchors, lengths))


def test_many_blocks_at_once_see_what_each_sees_alone():
    drafter = random_drafter(**SECOND, layer_types=("sliding_attention", "full_attention"), sliding_window=5)
    embedding, taps = random_target(drafter.config).embedding, taps_for(drafter, 2, 10)
    anchors, starts = torch.tensor([[[5, 6, 7], [8, 9, 10]], [[9, 2, 3], [1, 10, 4]]], device=DEVICE)
    seen = drafter.keys_and_values(taps, torch.arange(10, device=DEVICE).expand(2, -1))
    context = PortableContext(drafter, embedding, 2, 10)
    context.add(taps, starts.new_zeros(2))
    alone = torch.stack([context.block(*pair) for pair in zip(anchors.T, starts.T, strict=True)], 1)
    torch.testing.assert_close(drafter(seen, embedding, anchors, starts), alone, atol=2e-5, rtol=0)


def test_a_float16_target_does_not_overflow_the_drafter():
    drafter = random_drafter(**SECOND)
    drafter.fc.weight *= 30
    target = random_target(drafter.config, dtype=torch.float16)
    taps = (taps_for(drafter, 1, 6) * 5000).half()
    assert taps.isfinite().all() and not (taps @ drafter.fc.weight.T.half()).isfinite().all()
    placed = drafter.beside(target)
    context = open_context(placed, target.embedding, 1, 16)
    anchors, lengths, zeros = torch.tensor([[5], [6], [0]], device=DEVICE)
    context.add(taps, zeros)
    assert Chooser(placed, target).candidates(context.block(anchors, lengths)).logits.isfinite().all()
    assert (placed.dtype, drafter.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_target_layers": 5}, "depth 4, not 5"),
        ({"hidden_size": 32, "vocab_size": 200}, "width 64, not 32; vocabulary 211, not 200"),
    ],
)
def test_another_target_is_refused(changes, message):
    with pytest.raises(ValueError, match=f"for another target, with {message}"):
        random_drafter().beside(random_target(tiny_config(**changes)))


def test_the_fingerprint_knows_a_target_in_any_dtype():
    drafter = random_drafter()
    sidecar = packed(drafter, random_target(drafter.config), 8)
    for dtype in (torch.float16, torch.bfloat16):
        assert sidecar.beside(random_target(drafter.config, dtype=dtype)).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="another target, with fingerprint"):
        sidecar.beside(random_target(drafter.config, seed=2))
    assert dataclasses.replace(sidecar.config, target_fingerprint=None) == drafter.config


@pytest.mark.gpu
def test_a_portable_round_can_be_captured():
    drafter = random_drafter(**SECOND)
    target, taps = random_target(drafter.config), taps_for(drafter, 2, 6)
    context, chooser = PortableContext(drafter, target.embedding, 2, 8), Chooser(drafter, target)
    anchors, lengths, zeros = torch.tensor([[5, 6], [6, 3], [0, 0]], device=DEVICE)

    def drafts():
        context.add(taps, zeros)
        return chooser(context.block(anchors, lengths), anchors)

    first, graph = drafts(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = drafts()
    lengths -= 2
    graph.replay()
    assert torch.equal(replayed, drafts()) and not torch.equal(replayed, first)
