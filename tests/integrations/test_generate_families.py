"""Greedy float32 text and its logits equal the unpatched model's, family by family."""

import copy

import pytest
import torch
from integrations.generating import assert_same_text, assert_served, decoding, generate, pair, prompts
from machine import DEVICE
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import logitless

GROUPED = {"num_key_value_heads": 1}
WINDOW = {"sliding_window": 4}  # shorter than a prompt, and than a reply
VISION = {"image_size": 16, "patch_size": 8}
FAMILIES = {
    **{family: GROUPED for family in ("llama", "qwen3", "olmo2", "phi3", "glm4", "smollm3", "mixtral")},
    **{family: {} for family in ("gpt2", "gpt_neox", "opt", "falcon", "deepseek_v3")},
    "phi": {},  # a head with a bias
    "mistral": WINDOW,
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, **WINDOW},
    "gemma2": {"final_logit_softcapping": 2.0, **WINDOW},
    "gemma4_text": WINDOW,
    "gpt_oss": WINDOW,  # attention sinks
    "cohere2": {"logit_scale": 0.25, **WINDOW},
    "granite": {"logits_scaling": 4.0},
    "llama4_text": {"attention_chunk_size": 4},
    "llava": {"images": True, "image_token_index": 120, "vision_config": VISION},
    "gemma3": {"images": True, "mm_tokens_per_image": 4, "vision_config": VISION, "text_config": WINDOW},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family):
    stock, patched, report = pair(family, **copy.deepcopy(FAMILIES[family]))
    expected, actual = (
        generate(m, return_dict_in_generate=True, output_logits=True) for m in (stock, patched)
    )
    torch.testing.assert_close(actual.logits, expected.logits, rtol=0, atol=2e-4)
    assert generate(patched).tolist() == actual.sequences.tolist() == expected.sequences.tolist()
    assert report.generations.total() == 2, report


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}, "cache cannot be static"),
        ("bloom", {}, "position_ids"),
    ],
)
def test_other_families_run_stock_and_are_counted(family, options, reason):
    stock, patched, report = pair(family, **options)
    assert reason in report.left_stock["generate"]
    assert_same_text(stock, patched)
    assert [reason in why for why in report.stock_generations.elements()] == [True]


LONG = {"rope_type": "longrope", "original_max_position_embeddings": 24}
LONG |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 2.0}


@pytest.mark.parametrize(
    ("rope", "positions"),
    [({"rope_type": "dynamic", "factor": 4.0}, 24), (LONG, 48)],
    ids=["dynamic", "long"],
)
def test_changing_rotary_frequencies_are_served_until_they_would_change(rope, positions):
    rope = rope | {"rope_theta": 100.0}
    stock, patched, report = pair(rope_parameters=rope, max_position_embeddings=positions, eos_token_id=None)
    assert_same_text(stock, patched)
    assert_served(report)
    for tokens in (30, 10):
        assert_same_text(stock, patched, max_new_tokens=tokens)
    assert report.generations.total() == 2
    assert ["rotary" in why for why in report.stock_generations.elements()] == [True]


def test_a_model_that_changes_its_logits_in_another_way_runs_stock():
    stock, patched = decoding(), decoding()

    class Masking(type(stock)):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
            outputs = super().forward(input_ids, attention_mask, position_ids, **kwargs)
            outputs.logits[..., :60] = -torch.inf
            return outputs

    stock.__class__ = patched.__class__ = Masking
    report = logitless.patch(patched)
    assert assert_same_text(stock, patched)[:, -1].min() >= 60
    assert "does more to its logits" in report.left_stock["generate"]


@pytest.mark.parametrize("centred", [False, True])
def test_only_a_norm_that_is_seen_to_be_plain_is_fused(centred):
    stock, patched, report = pair()

    class Norm(type(stock.model.norm)):
        def forward(self, x):
            return super().forward(x - x.mean(-1, keepdim=True) if centred else x)

    stock.model.norm.__class__ = patched.model.norm.__class__ = Norm
    expected, actual = (
        generate(m, return_dict_in_generate=True, output_logits=True) for m in (stock, patched)
    )
    torch.testing.assert_close(actual.logits, expected.logits, rtol=0, atol=2e-4)
    assert_served(report)
    assert ("forward" in vars(patched._logitless.kept._engine.body._twin.model.norm)) != centred


@pytest.mark.parametrize("name", ["like_flash", "custom"])
def test_flash_attention_reads_only_the_prompts_and_an_unknown_one_runs_stock(name):
    rows = set()

    def attend(module, query, key, value, mask, **kwargs):
        assert mask is None
        rows.add(query.shape[2])
        return sdpa_attention_forward(module, query, key, value, None, **kwargs)

    AttentionInterface.register(name, attend)
    stock, patched, report = pair(**GROUPED)
    patched.config._attn_implementation = name
    assert_same_text(stock, patched, prompts([7, 7]))
    assert (1 in rows) == (name == "custom") == bool(report.stock_generations)


def test_a_model_that_ignores_its_positions_fails_the_trial():
    stock, patched, report = pair("gpt2")

    class Unplaced(torch.nn.Embedding):
        def forward(self, positions):
            return 9 * super().forward(torch.arange(positions.shape[1], device=DEVICE))[None]

    for model in (stock, patched):
        model.transformer.wpe.__class__ = Unplaced
    assert_same_text(stock, patched, prompts([4]))
    assert "other hidden states" in report.left_stock["generate"]


@pytest.mark.hub
def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return n\n"]
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE))
    expected = generate(model, inputs, max_new_tokens=16)
    report = logitless.patch(model)
    assert generate(model, inputs, max_new_tokens=16).tolist() == expected.tolist()
    assert "Paris" in tokenizer.decode(expected[0])
    assert_served(report)
