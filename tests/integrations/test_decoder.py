"""`Decoder`: its tokens, its logits, and what it does when a step cannot be taken."""

import pytest
import torch
from integrations.generating import STEPS, decoding, generate, prompts
from integrations.tiny_models import VOCAB
from machine import DEVICE

from logitless.decode import engine
from logitless.integrations import Decoder
from logitless.integrations.decoding.body import ModuleBody
from logitless.integrations.decoding.trial import learn_layout
from logitless.sampling import PackedHead, sample

SAMPLING = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 3}
SECOND_SLIDES = {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 3}
UNSTOPPED = {"eos_token_id": None}


def decode(decoder, inputs=None, steps=STEPS, **options):
    decoder.prefill(**inputs or prompts())
    return [decoder.step(**options) for _ in range(steps)]


def tokens_of(steps):
    return torch.stack([step.tokens for step in steps], 1).tolist()


@pytest.mark.parametrize("graph", [True, False])
def test_left_padded_prompts_get_stocks_tokens_and_logits(graph):
    model = decoding("gemma2", final_logit_softcapping=2.0, sliding_window=4, **UNSTOPPED)
    stock = generate(model, return_dict_in_generate=True, output_logits=True)
    steps = decode(Decoder(model, graph=graph), return_logits=True)  # all kept until the last has run
    assert tokens_of(steps) == stock.sequences[:, -STEPS:].tolist()
    for step, expected in zip(steps, stock.logits, strict=True):
        torch.testing.assert_close(step.logits, expected, rtol=0, atol=1e-4)
        assert torch.equal(step.logits.argmax(1), step.tokens)


@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampled"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_eager_captured_and_replayed_steps_agree_with_or_without_logits(dtype, options):
    model = decoding(dtype=dtype)
    with torch.no_grad():
        model.lm_head.weight[64:128] = model.lm_head.weight[:64]  # nearly every maximum is a tie
    eager = decode(Decoder(model, graph=False, **options), return_logits=True)
    decoder = Decoder(model, **options)
    for return_logits in (False, True, True):
        steps = decode(decoder, return_logits=return_logits)
        assert tokens_of(steps) == tokens_of(eager)
        if return_logits:
            assert all(torch.equal(a.logits, b.logits) for a, b in zip(steps, eager, strict=True))
        else:
            assert steps[0].logits is None
    assert options or not any(64 <= token < 128 for row in tokens_of(eager) for token in row)


@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampled"])
def test_a_packed_head_gives_the_full_heads_tokens_as_its_weights_change(kernels, options):
    model, inputs = decoding("olmo2", torch.bfloat16), prompts([4, 2])
    packed, full = (Decoder(model, bits=bits, **options) for bits in (6, 16))
    texts = []
    for _ in range(2):
        texts.append(tokens_of(decode(packed, inputs, steps=2)))
        assert texts[-1] == tokens_of(decode(full, inputs, steps=2))
        model.lm_head.weight.data.copy_(model.lm_head.weight.flip(0))  # no version counter sees this
    assert packed._engine.head.bits == 6 and texts[0] != texts[1]


def test_a_draw_is_samples_with_the_tokens_position_as_its_step():
    inputs = prompts()
    steps = decode(Decoder(decoding(), **SAMPLING), inputs, return_logits=True)
    for count, step in enumerate(steps):
        positions = inputs["attention_mask"].sum(1) + count
        assert torch.equal(step.tokens, sample(step.logits, **SAMPLING, step=positions).tokens)


def test_equal_prompts_get_their_own_streams_and_each_prefill_follows_the_global_seed():
    inputs = {"input_ids": prompts([6])["input_ids"].expand(4, -1)}
    decoder = Decoder(decoding(), temperature=2.0)
    torch.manual_seed(1)
    first, second = (tokens_of(decode(decoder, inputs)) for _ in range(2))
    torch.manual_seed(1)
    assert tokens_of(decode(decoder, inputs)) == first != second
    assert len({tuple(row) for row in first}) == 4


def test_a_row_with_its_own_seed_repeats_in_another_batch():
    model, inputs = decoding(), prompts()
    together = decode(Decoder(model, temperature=1.0, seed=torch.tensor([7, 8, 9])), inputs)
    first = {"input_ids": inputs["input_ids"][:1, -5:]}
    alone = decode(Decoder(model, temperature=1.0, seed=torch.tensor([7])), first)
    assert tokens_of(alone)[0] == tokens_of(together)[0]


def test_a_stop_id_finishes_its_sequence_alone():
    model = decoding()
    free = tokens_of(decode(Decoder(model)))
    stop = next(token for token in free[0][2:] if token not in free[1] + free[2])
    decoder = Decoder(model, stop=stop, pad=1)
    stopped, end = tokens_of(decode(decoder)), free[0].index(stop) + 1
    assert stopped == [free[0][:end] + [1] * (STEPS - end), *free[1:]]
    assert decoder.finished.tolist() == [True, False, False] and decoder.ok.all()


@pytest.mark.parametrize("padding", [range(20, VOCAB), torch.arange(VOCAB) >= 20], ids=["ids", "mask"])
def test_ids_that_pad_the_head_can_be_excluded(padding):
    decoder = Decoder(decoding(), temperature=5.0, suppress=padding)
    assert max(map(max, tokens_of(decode(decoder)))) < 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sequence_with_nan_is_marked_and_spoils_neither_its_neighbours_nor_the_next_batch(dtype):
    model, inputs = decoding(dtype=dtype), prompts()
    decoder = Decoder(model, suppress=[120], bits=6)
    clean = tokens_of(decode(decoder, inputs))
    with torch.no_grad():
        model.model.embed_tokens.weight[120] = torch.nan
    spoiled = inputs | {"input_ids": inputs["input_ids"].clone()}
    spoiled["input_ids"][0, -2] = 120
    tokens = tokens_of(decode(decoder, spoiled))
    assert decoder.ok.tolist() == [False, True, True]
    assert tokens[1:] == clean[1:] and all(0 <= token < VOCAB for token in tokens[0])
    assert tokens_of(decode(decoder, inputs)) == clean


def test_a_full_cache_is_an_error_before_any_write():
    decoder = Decoder(decoding(), max_length=14)
    expected = tokens_of(decode(decoder, steps=3))
    written = [tensor.clone() for tensor in (decoder._engine.state, *decoder._engine.body.keys)]
    with pytest.raises(RuntimeError, match=r"cache is full.*14 tokens"):
        decoder.step()
    with pytest.raises(ValueError, match="a prompt has 15 tokens"):
        decoder.prefill(**prompts([15]))
    assert all(map(torch.equal, written, (decoder._engine.state, *decoder._engine.body.keys)))
    assert tokens_of(decode(decoder, steps=3)) == expected


def test_the_last_learned_position_fills_the_cache():
    decoder = Decoder(decoding("gpt2", n_positions=16))
    decode(decoder, steps=5)
    with pytest.raises(RuntimeError, match="cache is full"):
        decoder.step()


def test_the_cache_grows(monkeypatch):
    model = decoding()
    expected = tokens_of(decode(Decoder(model), steps=20))
    monkeypatch.setattr(engine.Engine, "_capacity_for", lambda self, slots: slots)
    monkeypatch.setattr(engine, "_RESERVED_TOKENS", 2)
    decoder = Decoder(model)
    assert tokens_of(decode(decoder, steps=20)) == expected
    assert 30 <= decoder._engine.capacity < 50


@pytest.mark.parametrize("failing", ["sample", "logits"])
def test_a_step_that_fails_leaves_the_decoder_where_it_was(failing, monkeypatch):
    model, options = decoding(), SAMPLING | {"repetition_penalty": 1.5}
    expected = tokens_of(decode(Decoder(model, **options)))
    decoder = Decoder(model, graph=failing == "logits", max_length=11 + STEPS, **options)
    steps = decode(decoder, steps=4)
    method = getattr(PackedHead, failing)

    def fail(*args, **kwargs):
        if failing == "logits" and kwargs:  # asked by `sample`
            return method(*args, **kwargs)
        raise torch.OutOfMemoryError

    with monkeypatch.context() as broken, pytest.raises(torch.OutOfMemoryError):
        broken.setattr(PackedHead, failing, fail)
        decoder.step(return_logits=True)
    assert tokens_of(steps + [decoder.step() for _ in range(STEPS - 4)]) == expected


def test_it_works_in_and_out_of_inference_mode():
    with torch.inference_mode():
        decoder = Decoder(decoding())
        expected = tokens_of(decode(decoder))
    assert tokens_of(decode(decoder)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be"),
        ({"top_p": 1.5}, "top_p must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"stop": [VOCAB]}, "stop has an id outside"),
        ({"temperature": [0, 1]}, "temperature must be one number"),
        ({"suppress": torch.ones(2, VOCAB, dtype=torch.bool)}, "suppress must be an id"),
        ({"stop": [2.5]}, "stop must be an id"),
        ({"pad": -1}, "pad has an id outside"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Decoder(decoding(), **options)


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ([3, 4], None, "input_ids must be"),
        ([[3.0]], None, "input_ids must be"),
        ([[3, VOCAB]], None, "an id outside"),
        ([[3, 4]], [[1, 0]], "padded on the left"),
        ([[3, 4, 5]], [[1, 0, 1]], "padded on the left"),
        ([[3, 4]], [[1]], "shape of input_ids"),
    ],
)
def test_bad_prompts_are_named(ids, mask, message):
    decoder = Decoder(decoding())
    with pytest.raises(ValueError, match=message):
        decoder.prefill(torch.tensor(ids), mask and torch.tensor(mask))
    with pytest.raises(RuntimeError, match="prefill first"):
        decoder.step()


def test_a_model_that_cannot_be_decoded_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="cache cannot be static"):
        Decoder(decoding("mamba"))
    with pytest.raises(ValueError, match="neither a transformers model"):
        Decoder(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_the_body_reads_several_rows_at_each_sequences_own_length_and_taps_layers(attention):
    model = decoding("qwen3", num_hidden_layers=3, num_key_value_heads=1, **SECOND_SLIDES)
    model.set_attn_implementation(attention)
    tokens = prompts([12, 12])["input_ids"]
    states = model(tokens, output_hidden_states=True).hidden_states
    body = ModuleBody(model, learn_layout(model), taps=[1, 0]).sized(2, 32)
    lengths = torch.tensor([8, 2], device=DEVICE)
    first = body.prefill(tokens[:, :8], lengths)
    body.extend(torch.full((2, 6), 9, device=DEVICE), lengths)  # dropped, as rejected drafts are
    positions = lengths[:, None] + torch.arange(4, device=DEVICE)
    later = body.extend(tokens.gather(1, positions), lengths)
    for name, expected in (("hidden", states[-1]), ("taps", torch.cat([states[2], states[1]], -1))):
        torch.testing.assert_close(getattr(first, name), expected[:, :8], rtol=0, atol=1e-4)
        rows = expected.take_along_dim(positions[..., None], 1)
        torch.testing.assert_close(getattr(later, name), rows, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["olmo2", "mixtral", "qwen3"])  # the last has fused layers on a GPU
def test_16_bit_logits_are_as_near_float32s_as_stocks(family, dtype):
    model, inputs = decoding(family, dtype, num_key_value_heads=1, initializer_range=0.1), prompts([9] * 8)
    decoder = Decoder(model)
    steps = decode(decoder, inputs, return_logits=True)
    text = torch.cat([inputs["input_ids"], *(step.tokens[:, None] for step in steps[:-1])], 1)
    stock = model(text).logits[:, 8:]
    truth = model.float()(text).logits[:, 8:]
    ours = torch.stack([step.logits for step in steps], 1)
    errors = [(logits - truth).norm(dim=2) for logits in (ours, stock)]
    summary = torch.median if family == "mixtral" else torch.norm  # rounding may choose another expert
    assert summary(errors[0]) <= 1.25 * summary(errors[1])
    assert decoder._engine.graph_obstacle is None


@pytest.mark.gpu
def test_a_model_that_waits_for_the_device_runs_eagerly_and_leaves_the_device_usable():
    class Waiting(torch.nn.SiLU):
        def forward(self, x):
            return super().forward(x) * (x.abs().max().item() >= 0)

    model = decoding()
    expected = tokens_of(decode(Decoder(model)))
    model.model.layers[1].mlp.act_fn = Waiting()
    decoder = Decoder(model)
    assert [tokens_of(decode(decoder)) for _ in range(3)] == [expected] * 3
    assert "waits for the device" in decoder._engine.graph_obstacle
    assert torch.rand(4, device=DEVICE).isfinite().all()


@pytest.mark.gpu
def test_a_replayed_step_never_waits():
    decoder = Decoder(decoding(dtype=torch.bfloat16), **SAMPLING)
    decode(decoder, steps=2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step = decoder.step(return_logits=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.logits.shape == (3, VOCAB) and len(decoder._engine._graphs) == 1
