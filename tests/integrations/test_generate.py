"""A patched `generate` takes the stock one's arguments and gives its results."""

import copy
import inspect
import random

import pytest
import torch
import transformers as hf
from integrations.generating import STEPS, assert_same_text, assert_served, generate, pair, prompts
from integrations.tiny_models import VOCAB, character_tokenizer
from machine import DEVICE

import logitless

OUTPUTS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.8, "min_p": 0.05}
STOPS = list(range(3, VOCAB, 5))  # so many that sequences end at different steps


@pytest.fixture(scope="module")
def models():
    return pair()


@pytest.fixture
def both(models):
    """A stock and a patched model, whose every call in the test must have been ours."""
    stock, patched, report = models
    report.generations.clear()
    report.stock_generations.clear()
    yield stock, patched
    assert_served(report, max(1, report.generations.total()))


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append((tokens.device.type, tokens.dtype, tokens.tolist()))

    def end(self):
        self.calls.append("end")


class Halving(hf.LogitsProcessor):
    """Works in place, and reads the text so far."""

    def __call__(self, input_ids, scores):
        return scores.scatter_(1, input_ids[:, -2:], -9.0).div_(2)


class EndsOnMultiple(hf.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] % 4 == 0


OPTIONS = {
    "one token": {"max_new_tokens": 1},
    "max_length": {"max_new_tokens": None, "max_length": 15},
    "stop ids": {"eos_token_id": STOPS, "max_new_tokens": 40},
    "another pad": {"eos_token_id": STOPS, "pad_token_id": 77},
    "min_new_tokens": {"eos_token_id": STOPS, "min_new_tokens": 6},
    "min_length": {"eos_token_id": STOPS, "min_length": 16},
    "penalty": {"repetition_penalty": 3.0},
    "penalty after the prompt": {"logits_processor": [hf.RepetitionPenaltyLogitsProcessor(3.0, 11)]},
    "penalty after a prefix": {"logits_processor": [hf.RepetitionPenaltyLogitsProcessor(0.3, 8)]},
    "reward": {"repetition_penalty": 0.3},
    "suppress": {"suppress_tokens": list(range(0, VOCAB + 9, 2))},
    "n-grams": {"no_repeat_ngram_size": 1, "eos_token_id": STOPS},
    "bad words": {"bad_words_ids": [[i] for i in range(50)], "begin_suppress_tokens": list(range(90))},
    "allowed": {"prefix_allowed_tokens_fn": lambda row, ids: [row + 3, len(ids)]},
    "processor": {"logits_processor": [Halving()]},
    "criterion": {"stopping_criteria": [EndsOnMultiple()]},
    "criterion and stop ids": {"stopping_criteria": [EndsOnMultiple()], "eos_token_id": STOPS},
    "criterion without stop ids": {"stopping_criteria": [EndsOnMultiple()], "eos_token_id": None},
    "stop strings": {"stop_strings": list("aeiouAEIOU0123456789"), "tokenizer": character_tokenizer()},
    "top-k 1": {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    "static cache": {"cache_implementation": "static", "disable_compile": True},
    "config": {"generation_config": hf.GenerationConfig(max_new_tokens=4), "max_new_tokens": 4},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_text_and_stream_equal_stocks(both, name):
    streams = Recorder(), Recorder()
    expected, actual = (generate(m, **OPTIONS[name], streamer=s) for m, s in zip(both, streams, strict=True))
    assert (actual.dtype, actual.device, actual.tolist()) == (
        expected.dtype,
        expected.device,
        expected.tolist(),
    )
    assert streams[1].calls == streams[0].calls


@pytest.mark.parametrize("seed", range(8))
def test_random_prompts_with_random_options(both, seed):
    chance = random.Random(seed)
    inputs = prompts([chance.randint(1, 40) for _ in range(chance.randint(1, 4))], seed)
    names = ["min_new_tokens", "penalty", "suppress", "criterion", "stop ids", "n-grams", "another pad"]
    assert_same_text(*both, inputs, **{k: v for n in chance.sample(names, 3) for k, v in OPTIONS[n].items()})


def test_no_prompt_at_all_and_int32_ids(both):
    assert_same_text(*both, {"inputs": None})
    assert_same_text(*both, {name: value.int() for name, value in prompts().items()}, min_new_tokens=3)


def test_positional_prompts_without_a_mask(both):
    ids = prompts()["input_ids"]
    expected, actual = (model.generate(ids, hf.GenerationConfig(max_new_tokens=5)) for model in both)
    assert torch.equal(actual, expected)
    assert inspect.signature(both[1].generate) == inspect.signature(both[0].generate)


@pytest.mark.parametrize("name", ["stop ids", "penalty", "processor", "criterion", "top-k 1"])
def test_scores_and_logits_equal_stocks(both, name):
    expected, actual = (generate(model, **OPTIONS[name], **OUTPUTS) for model in both)
    assert type(actual) is type(expected) and actual.keys() == expected.keys()
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.scores, expected.scores, rtol=0, atol=1e-4)
    if name == "processor":  # stock's logits are overwritten by it
        assert all(logits.min() != -4.5 for logits in actual.logits)
    else:
        torch.testing.assert_close(actual.logits, expected.logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("options", [{}, OPTIONS["criterion"]], ids=["ahead", "watched"])
def test_the_returned_cache_continues_like_stocks(options):
    stock, patched, report = pair("gemma2", sliding_window=6)
    mask = prompts()["attention_mask"]
    results = []
    for model in (stock, patched):
        first = generate(model, return_dict_in_generate=True, eos_token_id=STOPS, **options)
        longer = torch.nn.functional.pad(mask, (0, first.sequences.shape[1] - mask.shape[1]), value=1)
        inputs = {"input_ids": first.sequences, "attention_mask": longer}
        results.append(generate(stock, inputs, **OUTPUTS, **{list(first)[-1]: first[-1]}).logits)
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
    assert_served(report)


def test_sampling_repeats_with_the_seed_and_outputs_change_no_token(both):
    stock, patched = both
    tokens, watched = generate(patched, **SAMPLING), generate(patched, **SAMPLING, **OUTPUTS)
    assert torch.equal(tokens, watched.sequences)
    assert not torch.equal(tokens, patched.generate(**prompts(), max_new_tokens=STEPS, **SAMPLING))
    assert stock.compute_transition_scores(tokens, watched.scores).isfinite().all()


@pytest.mark.parametrize(
    "options", [{}, SAMPLING, {"top_p": 0.6}, {"typical_p": 0.5, "temperature": 2.0}], ids=str
)
def test_draws_fit_stocks_distribution(both, options):
    stock, patched = both
    inputs, options, draws = prompts([3]), {"do_sample": True, "max_new_tokens": 1} | options, 1500
    expected = draws * generate(stock, inputs, **options, **OUTPUTS).scores[0][0].softmax(0)
    counts = generate(patched, inputs, **options, num_return_sequences=draws)[:, -1].bincount(minlength=VOCAB)
    possible = expected > 0
    assert not counts[~possible].any()
    freedom = int(possible.sum()) - 1
    assert ((counts - expected)[possible].square() / expected[possible]).sum() < freedom + 5 * (
        2 * freedom
    ) ** 0.5


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, OUTPUTS], ids=["greedy", "sampled", "watched"])
def test_nan_raises_and_the_next_call_is_unharmed(options):
    stock, patched, _ = pair()
    with torch.no_grad():
        patched.model.embed_tokens.weight[120] = torch.nan
    inputs = prompts()
    inputs["input_ids"][1, -1] = 120
    with pytest.raises(RuntimeError, match="sequence 1: its logits hold NaN"):
        generate(patched, inputs, **options)
    assert_same_text(stock, patched, suppress_tokens=[120])


def test_a_processor_that_forbids_everything_raises():
    with pytest.raises(RuntimeError, match="are all -inf"):
        generate(pair()[1], logits_processor=[lambda ids, scores: scores - torch.inf])


def stock_only_options(model):
    inputs = prompts()
    cache = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {
        "beam search": {"num_beams": 2},
        "assisted generation": {"inputs": prompts([6]), "prompt_lookup_num_tokens": 2},
        "assistant_model": {"inputs": prompts([6]), "assistant_model": copy.deepcopy(model)},
        "custom_generate": {"custom_generate": type(model)._sample},
        "use_cache": {"use_cache": False},
        cache: {cache: hf.DynamicCache(config=model.config)},
        "inputs_embeds": {"inputs": {"inputs_embeds": model.model.embed_tokens(inputs["input_ids"])}},
        "position_ids": {"position_ids": torch.arange(11, device=DEVICE).expand(3, -1) * 2},
        "output_hidden_states": {"output_hidden_states": True},
        "padded on the left": {"inputs": {name: value.flip(1) for name, value in inputs.items()}},
    }


def test_other_calls_run_stock_and_are_counted():
    stock, patched, report = pair()
    for (reason, theirs), ours in zip(
        stock_only_options(stock).items(), stock_only_options(stock).values(), strict=True
    ):
        streams = [Recorder() if "beam" not in reason else None for _ in range(2)]
        expected = generate(stock, **theirs, streamer=streams[0])
        assert torch.equal(generate(patched, **ours, streamer=streams[1]), expected)
        assert streams[0] is None or streams[0].calls == streams[1].calls
        assert [reason in why for why in report.stock_generations.elements()] == [True], reason
        assert f"1 stock, because {next(iter(report.stock_generations))}" in str(report)
        report.stock_generations.clear()
    assert not report.generations


def test_stocks_own_errors_remain():
    _, patched, _ = pair()
    with pytest.raises(ValueError, match="not used by the model"):
        generate(patched, temprature=0.5)
    with pytest.raises(ValueError, match="max_length"):
        generate(patched, max_new_tokens=None, max_length=5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bitwise_gives_stocks_draws_and_logits(dtype):
    stock, patched, _ = pair(dtype=dtype)
    logitless.unpatch(patched)
    assert "bitwise" in logitless.patch(patched, bitwise=True).left_stock["generate"]
    expected, actual = (generate(model, **SAMPLING, **OUTPUTS) for model in (stock, patched))
    assert torch.equal(actual.sequences, expected.sequences)
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))
