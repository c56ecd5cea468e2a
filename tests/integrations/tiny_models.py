"""Tiny random models of any transformers family, and their comparison with an unpatched twin."""

import copy
import inspect

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

import logitless

VOCAB = 131
SMALL = {
    "vocab_size": VOCAB,
    "vocab_size_per_layer_input": VOCAB,
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "embed_dim", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["out_hidden_size", "embedding_size", "lru_width", "attention_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "moe_intermediate_size", "intermediate_size_mlp"], 32),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_head", "num_heads", "n_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group"], 1),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "v_head_dim", "rotary_dim"], 16),
    **dict.fromkeys(["head_dim", "qk_nope_head_dim"], 16),
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,  # logits large enough for a wrong scale or cap to show
}


def small_config(config_class, **overrides):
    """Shrink whichever size fields the class and its sub-configs have."""
    fields = inspect.signature(config_class).parameters
    values = {name: value for name, value in SMALL.items() if name in fields}
    if config_class.sub_configs:
        default = config_class()
        for name in config_class.sub_configs:
            if (part := getattr(default, name, None)) is not None:
                values[name] = small_config(type(part), **overrides.pop(name, {}))
    return config_class(**values | overrides)


def tiny(family="llama", *, images=False, **overrides):
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if images else AutoModelForCausalLM
    model = auto.from_config(small_config(CONFIG_MAPPING[family], **overrides))
    bias = getattr(model.get_output_embeddings(), "bias", None)
    if bias is not None:
        torch.nn.init.normal_(bias)
    return model.train()


def character_tokenizer():
    """One token for each ASCII character, after the three special ones."""
    entries = ["<pad>", "<s>", "</s>", *map(chr, range(VOCAB - 3))]
    tokenizer = Tokenizer(models.WordLevel({entry: i for i, entry in enumerate(entries)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def save_tiny(folder, *args, **kwargs):
    """A model folder with a tokenizer, as `from_pretrained` reads it."""
    tiny(*args, **kwargs).save_pretrained(folder)
    character_tokenizer().save_pretrained(folder)
    return str(folder)


def twins(*args, **kwargs):
    """A stock model, a patched copy and the patch's report."""
    stock = tiny(*args, **kwargs)
    patched = copy.deepcopy(stock)
    return stock, patched, logitless.patch(patched)


def batch(rows=2, length=12, seed=0):
    tokens = torch.randint(3, 100, (rows, length), generator=torch.Generator().manual_seed(seed))
    labels = tokens.clone()
    labels[0, :4] = -100
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}


def gradients(model):
    return {name: value.grad for name, value in model.named_parameters() if value.grad is not None}


def assert_same_step(stock, patched, inputs=None, objective=lambda outputs: outputs.loss, tolerance=1e-4):
    """Both models give the same objective and the same gradient for every parameter."""
    results = []
    for model in (stock, patched):
        torch.manual_seed(1)
        model.zero_grad()
        value = objective(model(**(inputs or batch())))
        value.backward()
        results.append((value.detach(), list(gradients(model).values())))
    (expected, expected_grads), (actual, actual_grads) = results
    torch.testing.assert_close(actual, expected, rtol=tolerance / 10, atol=0)
    largest = max(grad.norm() for grad in expected_grads)
    for name, mine, theirs in zip(gradients(stock), actual_grads, expected_grads, strict=True):
        # The second term allows for gradients that are zero but for rounding, such as a key bias's.
        assert (mine - theirs).norm() <= tolerance * (theirs.norm() + 0.01 * largest), name


def assert_fused(report, calls=1):
    """Our loss served every call, and no logits were built."""
    assert report, report
    assert (report.calls, report.engines.total(), report.logits_built) == (calls, calls, 0), report
