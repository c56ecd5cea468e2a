"""Loss and every gradient equal the unpatched model's, family by family."""

import pytest
import torch
from integrations.tiny_models import assert_fused, assert_same_step, batch, tiny, twins

import logitless

AUXILIARY_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
HYBRID = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}

CAUSAL = {
    **{
        family: {}
        for family in (
            *(
                "llama",
                "mistral",
                "qwen2",
                "qwen3",
                "smollm3",
                "olmo2",
                "phi3",
                "glm4",
                "stablelm",
                "starcoder2",
            ),
            *("gemma", "gemma4_text", "gpt2", "gpt_neox", "opt", "bloom", "falcon", "mamba", "rwkv"),
            *("deepseek_v3", "llama4_text"),
            *("phi", "gptj", "bert"),  # heads with a bias
        )
    },
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma3_text": {"final_logit_softcapping": 2.0},
    "recurrent_gemma": {"logits_soft_cap": 2.0, "block_types": ["recurrent", "attention"]},
    "cohere": {"logit_scale": 0.25},
    "cohere2": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 4.0},  # divides
    "hyperclovax": {"logits_scaling": 4.0},  # multiplies
    "falcon_h1": {"lm_head_multiplier": 0.5, "mamba_d_ssm": 64, **HYBRID},
    "inkling_text": {"unpadded_vocab_size": 110},
    "granitemoe": {"logits_scaling": 4.0},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    "mixtral": AUXILIARY_LOSS,
    "qwen3_moe": AUXILIARY_LOSS,
    "gpt_oss": AUXILIARY_LOSS,
}

IMAGE_TOKEN = 120
VISION = {"image_size": 16, "patch_size": 8}
IMAGE_TEXT = {
    "llava": {"image_token_index": IMAGE_TOKEN, "vision_config": VISION},
    "paligemma": {"image_token_index": IMAGE_TOKEN, "projection_dim": 32, "vision_config": VISION},
    # The text class would apply this cap. Whether this class does is observed, not read from the config.
    "gemma3": {
        "image_token_index": IMAGE_TOKEN,
        "mm_tokens_per_image": 4,
        "vision_config": VISION,
        "text_config": {"final_logit_softcapping": 2.0},
    },
}


@pytest.mark.parametrize("family", CAUSAL)
def test_causal(family):
    stock, patched, report = twins(family, **CAUSAL[family])
    assert_same_step(stock, patched)
    assert_fused(report)
    assert torch.equal(*(model.eval()(**batch()).logits for model in (stock, patched)))


@pytest.mark.parametrize("family", IMAGE_TEXT)
def test_image_text(family):
    stock, patched, report = twins(family, images=True, **IMAGE_TEXT[family])
    inputs = batch() | {"pixel_values": torch.randn(2, 3, 16, 16)}
    inputs["input_ids"][:, 1:5] = IMAGE_TOKEN
    if family != "llava":
        inputs["token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).long()
    assert_same_step(stock, patched, inputs)
    assert_fused(report)
    assert any(value.grad is not None for name, value in patched.named_parameters() if "vision" in name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights(dtype):
    stock, patched, report = twins("gemma2")
    assert_same_step(stock.to(dtype), patched.to(dtype), tolerance=0.05)
    assert_fused(report)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("bamba", {"z_loss_coefficient": 0.1, "attn_layer_indices": [1], **HYBRID}, "applies `logsumexp`"),
        ("cpmant", {"dim_head": 16, "dim_ff": 32}, "does not compute its loss with loss_function"),
    ],
)
def test_refused(family, options, reason):
    model = tiny(family, **options)
    attributes = set(vars(model))
    report = logitless.patch(model)
    assert not report and reason in report.left_stock["loss"]
    assert set(vars(model)) == attributes
