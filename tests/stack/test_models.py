"""Fused steps of transformers models, against the models' own forward passes."""

import copy
from unittest import mock

import pytest
import torch
from machine import DEVICE

from logitless.decode.stack import cached, reference
from logitless.decode.stack.layers import Cache
from logitless.verify.rule import compare, relative_error

transformers = pytest.importorskip("transformers")

from logitless.integrations import fused_body  # noqa: E402
from logitless.integrations.decoding.body import ModuleBody  # noqa: E402
from logitless.integrations.decoding.plan import Plan  # noqa: E402
from logitless.integrations.stack_reading import FAMILIES, embed, read_stack  # noqa: E402

SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [9.0] * 4, "rope_theta": 1e4}
EAGER = {"attn_implementation": "eager"}
MODELS = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0},
    },
    "mistral": {
        "sliding_window": 5,
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
    },
    "ministral": SLIDING,
    "qwen2": SLIDING | {"use_sliding_window": True},
    "qwen3": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1},
    "phi3": {"rope_parameters": LONG | {"partial_rotary_factor": 0.5}, "max_position_embeddings": 16384},
    "gemma": {},
    "gemma2": SLIDING | {"attn_logit_softcapping": 0.5},
    "gemma3_text": SLIDING,
}
TOKENS = torch.randint(50, (2, 14), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def tiny(family="qwen3", dtype=torch.bfloat16, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    config = transformers.CONFIG_MAPPING[family](
        **sizes | heads | ids | copy.deepcopy(MODELS.get(family, {})) | changes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.15 * torch.randn_like(parameter)
    return model.to(DEVICE, dtype)


def generic_body(model, taps=()):
    return ModuleBody(model, Plan(model).layout, taps=taps).sized(2, 16)


def assert_steps_are_the_models(model, body):
    lengths = torch.tensor([11, 7], device=DEVICE)
    at = torch.arange(2, device=DEVICE)[:, None], lengths[:, None] + torch.arange(3, device=DEVICE)
    body.prefill(TOKENS[:, :11], lengths)
    passed = body.extend(TOKENS[at], lengths)
    stock, truth = (
        each.model(TOKENS, output_hidden_states=True).hidden_states
        for each in (model, copy.deepcopy(model).float())
    )
    assert compare(passed.hidden, stock[2][at], truth[2][at]).passed
    assert passed.taps is None or compare(passed.taps, stock[1][at], truth[1][at]).passed


def test_every_family_is_tested():
    assert {name.removesuffix("_text") for name in MODELS} == set(FAMILIES)


@pytest.mark.parametrize(("family", "changes"), [*((family, {}) for family in MODELS), ("gemma2", EAGER)])
def test_the_reading_is_the_model(family, changes):
    model = tiny(family, torch.float32, **changes)
    caches = [Cache(*torch.zeros(2, 2, 1, 14, 16, device=DEVICE)) for _ in range(2)]
    passed = reference.run(read_stack(model, 14), embed(model)(TOKENS), caches, TOKENS.new_zeros(2))
    assert relative_error(passed.hidden, model.model(TOKENS).last_hidden_state) < 1e-5


@pytest.mark.parametrize(("family", "dtype"), [("phi3", torch.float16), ("gemma3_text", torch.bfloat16)])
def test_fused_steps(gated_kernels, family, dtype):
    model = tiny(family, dtype)
    generic = generic_body(model, [0])
    body, reason = fused_body.Fusion(model, [0]).accelerated(generic)
    assert reason is None and body is not generic and body.keys is generic.keys
    assert_steps_are_the_models(model, body)
    for parameter in model.parameters():  # as an optimizer would
        parameter.neg_()
    assert_steps_are_the_models(model, body)


@pytest.mark.parametrize("family", ["phi3", "gemma3_text"])
def test_a_models_own_modules_attend_through_the_kernel(gated_kernels, family):
    model = tiny(family)
    body = ModuleBody(model, Plan(model).layout).sized(2, 14)  # full, as a CPU is shown only what is written
    with mock.patch.object(cached, "attend_cached", wraps=cached.attend_cached) as attend:
        assert_steps_are_the_models(model, body)
    windows = [call.args[1].window for call in attend.call_args_list]
    assert windows[-2:] == [layer.attention.window for layer in read_stack(model, 14).layers]


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def first(model):
    return model.model.layers[0]


def with_lora(model):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), model)


CHANGES = {
    "hooks": lambda model: first(model).mlp.register_forward_hook(lambda *_: None),
    "Doubled": lambda model: setattr(first(model).mlp.up_proj, "__class__", Doubled),
    "replaced": lambda model: setattr(first(model), "forward", first(model).forward),
    "unknown role": lambda model: first(model).self_attn.register_buffer("sinks", TOKENS),
    "differ in dtype": lambda model: first(model).input_layernorm.float(),
    "contiguous": lambda model: setattr(
        first(model).mlp.up_proj.weight, "data", first(model).mlp.down_proj.weight.T
    ),
    "activation is ReLU": lambda model: setattr(first(model).mlp, "act_fn", torch.nn.ReLU()),
    "dropout": lambda model: setattr(first(model.train()).self_attn, "attention_dropout", 0.1),
    "not causal": lambda model: setattr(first(model).self_attn, "is_causal", False),
    "lora": with_lora,
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_changed_model_is_declined(gated_kernels, cause):
    model = tiny()
    generic = generic_body(model)
    CHANGES[cause](model)
    body, reason = fused_body.Fusion(model).accelerated(generic)
    assert body is generic and cause in reason


@pytest.mark.parametrize(
    ("family", "dtype", "cause"), [("olmo2", torch.bfloat16, "Olmo2"), ("qwen3", torch.float32, "float32")]
)
def test_other_models_are_declined(gated_kernels, family, dtype, cause):
    model = tiny(family, dtype)
    assert cause in fused_body.Fusion(model).accelerated(generic_body(model))[1]


def test_the_trial_catches_what_reading_cannot_see(gated_kernels, monkeypatch):
    model = tiny(num_hidden_layers=1)
    monkeypatch.setattr("transformers.models.qwen3.modeling_qwen3.rotate_half", lambda x: x.flip(-1))
    generic = generic_body(model)
    with pytest.warns(UserWarning, match="model's own"):
        assert fused_body.Fusion(model).accelerated(generic)[0] is generic


def test_the_trial_catches_a_fault_in_a_single_rows_kernel(gated_kernels, monkeypatch):
    from logitless.decode.stack import fused

    model, stock = tiny(num_hidden_layers=1), fused.mlp_parts
    monkeypatch.setattr(fused, "mlp_parts", lambda x, layer: stock(x, layer) * (len(x) > 1))
    generic = ModuleBody(model, Plan(model).layout).sized(1, 16)
    with pytest.warns(UserWarning, match="first layer"):
        assert fused_body.Fusion(model).accelerated(generic)[0] is generic
