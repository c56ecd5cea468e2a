"""Rows, drafts and checkpoints agree with the `dflash` package, the format's reference implementation."""

import pytest
import torch
from drafters import SECOND, random_drafter, random_target
from machine import DEVICE

from logitless.dflash import Drafter
from logitless.dflash.choice import Chooser
from logitless.dflash.context import PortableContext

oracle = pytest.importorskip("dflash.model")

SLIDING = {"layer_types": ("sliding_attention", "full_attention"), "sliding_window": 3}
SCALED = {"input_embedding_scale": 1.5, "output_multiplier": 0.7, "final_logit_softcapping": 4.0}
CONFIGS = {
    "first": {},
    "biased and scaled": SCALED | {"attention_bias": True, "target_layer_ids": (2, 0, 1)},
    "sliding": SLIDING | {"block_size": 6},
    "causal": SLIDING | {"is_causal": True},
    "second": SECOND | {"block_size": 8},
    "second, sliding both ways": SECOND | SLIDING | SCALED | {"is_causal": False, "block_size": 6},
    "convolution longer than the block": SECOND | {"conv_kernel_size": 4, "block_size": 3},
}


def their_model(drafter, folder):
    drafter.save_pretrained(folder)
    kind = oracle.DFlash2DraftModel if drafter.config.version == 2 else oracle.DFlashDraftModel
    model, loading = kind.from_pretrained(folder, use_kernels=False, output_loading_info=True)
    assert not any(loading.values())
    return model.to(DEVICE).requires_grad_(False)


@pytest.mark.parametrize("changes", CONFIGS.values(), ids=CONFIGS)
def test_rows_and_drafts(changes, tmp_path):
    torch.manual_seed(0)
    drafter = random_drafter(**changes)
    config, theirs = drafter.config, their_model(drafter, tmp_path)
    target = random_target(config, bias=True)
    taps = torch.randn(3, 12, drafter.fc.weight.shape[1], device=DEVICE)
    anchors, lengths = torch.tensor([[5, 77, 210], [12, 1, 7]], device=DEVICE)

    context = PortableContext(drafter, target.embedding, 3, 16)
    context.add(taps[:, :5], torch.zeros_like(lengths))
    context.add(taps[:, 5:], torch.full_like(lengths, 5))
    rows = context.block(anchors, lengths)
    chooser = Chooser(drafter, target)
    plain, chosen = chooser.candidates(rows).tokens[..., 0], chooser(rows, anchors)

    def head(hidden):
        return hidden @ target.weight.T + target.bias

    for index, length in enumerate(lengths.tolist()):
        tokens = [anchors[index].item()] + [config.mask_token_id] * (config.block_size - 1)
        expected = theirs(
            target_hidden=taps[None, index, :length],
            noise_embedding=target.embedding[tokens][None] * config.input_embedding_scale,
            position_ids=torch.arange(length + config.block_size, device=DEVICE)[None],
        )
        torch.testing.assert_close(rows[index], expected[0], atol=5e-5, rtol=0)
        path = their_plain = theirs.compute_logits(expected[:, 1:], head).argmax(2)
        if config.version == 2:
            path = theirs.propose(expected[:, 1:], anchors[index, None], head, 0.0)[0]
        assert torch.equal(plain[index], their_plain[0]) and torch.equal(chosen[index], path[0])
    assert torch.equal(plain, chosen) == (config.version == 1)


@pytest.mark.parametrize("name", ["biased and scaled", "second, sliding both ways"])
def test_reading_what_the_oracle_saves(name, tmp_path):
    drafter = random_drafter(**CONFIGS[name])
    their_model(drafter, tmp_path / "ours").save_pretrained(tmp_path / "theirs")
    read = Drafter.from_pretrained(tmp_path / "theirs", device=DEVICE)
    assert read.config == drafter.config
    torch.testing.assert_close(read.state_dict(), drafter.state_dict(), atol=0, rtol=0)
