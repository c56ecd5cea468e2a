"""The fused drafter against the portable one."""

import pytest
import torch
from drafters import SECOND, random_drafter, random_target
from machine import DEVICE

from logitless.dflash import fused_selftest
from logitless.dflash.context import PortableContext, open_context
from logitless.dflash.storage import packed
from logitless.verify.rule import compare

fused = pytest.importorskip("logitless.dflash.fused", reason="needs Triton")
pytestmark = pytest.mark.usefixtures("gated_kernels")

SLIDING = {"layer_types": ("sliding_attention", "full_attention"), "sliding_window": 3}


def drafted(kind, drafter, embedding, taps):
    """Blocks amid loaded rows and at the very end of the cache, which they must leave as it is."""
    context = kind(drafter, embedding, 2, 70)
    for tensor in (*context.keys, *context.values):
        tensor.fill_(torch.nan)
    context.add(taps[:, :66], torch.tensor([0, 0], device=DEVICE))
    context.add(taps[:, 66:], torch.tensor([66, 20], device=DEVICE))
    anchors = torch.tensor([7, 100], device=DEVICE)
    rows = [context.block(anchors, torch.tensor(lengths, device=DEVICE)) for lengths in ([62, 0], [70, 24])]
    return torch.cat(rows), torch.stack([*context.keys, *context.values]).nan_to_num()


@pytest.mark.parametrize(
    ("bits", "changes"),
    [
        (None, SLIDING | {"attention_bias": True, "input_embedding_scale": 3}),
        (8, {"is_causal": True, "num_hidden_layers": 1}),
        (4, SECOND | SLIDING | {"is_causal": False, "conv_kernel_size": 3}),
    ],
)
def test_fused_blocks_for_a_float16_target(bits, changes):
    drafter = random_drafter(**changes).bfloat16()
    drafter = packed(drafter, random_target(drafter.config), bits) if bits else drafter
    embedding = random_target(drafter.config, dtype=torch.float16).embedding
    taps = (1e4 * torch.randn(2, 70, 128, generator=torch.Generator().manual_seed(0))).to(
        DEVICE, torch.float16
    )
    outcomes = (
        drafted(fused.FusedContext, drafter, embedding, taps),
        drafted(PortableContext, drafter, embedding, taps),
        drafted(PortableContext, drafter.converted(DEVICE, torch.float32), embedding, taps),
    )
    for results in zip(*outcomes, strict=True):
        assert (comparison := compare(*results)).passed, comparison


def test_only_a_drafter_that_passes_its_self_test_is_fused(monkeypatch):
    def opened(dtype, **changes):
        drafter = random_drafter(**changes).to(dtype)
        return type(open_context(drafter, random_target(drafter.config).embedding, 1, 8))

    state = torch.get_rng_state()
    assert all(comparison.passed for comparison in list(fused_selftest.checks(DEVICE))[-1][-1]().values())
    assert torch.equal(torch.get_rng_state(), state)
    assert (opened(torch.bfloat16), opened(torch.float32)) == (fused.FusedContext, PortableContext)
    monkeypatch.setattr(fused, "remember", lambda *_: None)
    with pytest.warns(UserWarning, match="drafter Triton path is off"):
        assert opened(torch.bfloat16, rope_theta=12345.0) is PortableContext
