"""Whatever the drafter does, the text is the target's."""

import math
import random

import pytest
import torch
import transformers
from drafters import SECOND
from integrations.generating import assert_same_text, assert_served, generate, prompts
from speculation.speculating import BLOCK, plain, trio

pytestmark = pytest.mark.usefixtures("always_pays")
ENDLESS = {"eos_token_id": None, "pad_token_id": 0}
TARGETS = {
    "gpt2": {},
    "llama": {},
    "qwen3": {"num_key_value_heads": 1},
    "mistral": {"sliding_window": 3},
    "gemma2": {"sliding_window": 5},
    "mixtral": {},
}


def assert_drafted(report, calls=1):
    assert_served(report, calls)
    assert report.rounds and not report.undrafted_generations and not report.drafters_dropped, report


@pytest.mark.parametrize("version", [{}, SECOND], ids=["dflash", "dflash2"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_random_drafter_leaves_greedy_text_as_it_is(family, version):
    stock, patched, report = trio(family, drafter=version)
    for inputs in (prompts(), prompts((7,)), prompts((1,))):
        assert_same_text(stock, patched, inputs, max_new_tokens=14)
    assert_drafted(report, 3)
    assert 1 <= report.acceptance_length < 1.5 and not report.non_finite_rounds


@pytest.mark.parametrize("family", TARGETS)
def test_refused_drafts_leave_no_trace(family, oracle):
    stock, patched, report = trio(family, **TARGETS[family])
    expected = oracle.learn(generate(stock, max_new_tokens=30, **ENDLESS), wrong=0.3)
    assert generate(patched, max_new_tokens=30, **ENDLESS).tolist() == expected.tolist()
    assert_drafted(report)
    assert 1.5 < report.acceptance_length < BLOCK


@pytest.mark.parametrize("budget", [1, 3, 5, 6, 17])
def test_a_perfect_drafter_gives_a_block_a_round_up_to_the_limit(budget, oracle):
    stock, patched, report = trio("gpt2")
    longer = oracle.learn(generate(stock, max_new_tokens=20, **ENDLESS))
    assert generate(patched, max_new_tokens=budget, **ENDLESS).tolist() == longer[:, : 11 + budget].tolist()
    assert (report.rounds, report.round_tokens) == (3 * math.ceil((budget - 1) / BLOCK), 3 * (budget - 1))


def test_a_stop_token_in_the_middle_of_an_accepted_block_ends_the_text(oracle):
    stock, patched, report = trio()
    inputs = prompts((6,), seed=1)
    text = oracle.learn(generate(stock, inputs, **ENDLESS), inputs)[0, 6:].tolist()
    assert text.index(text[6]) == 6
    assert generate(patched, inputs, eos_token_id=text[6])[0, 6:].tolist() == text[:7]
    assert (report.rounds, report.round_tokens) == (2, 6)


@pytest.mark.parametrize("least", [2, 4, 5, 7])
def test_stop_tokens_are_allowed_from_the_right_row_on(least, oracle):
    stock, patched, report = trio()
    options = {"eos_token_id": list(range(8, 131)), "min_new_tokens": least}
    expected = oracle.learn(generate(stock, **options))
    assert expected[:, 11 + least].max() >= 8
    assert generate(patched, **options).tolist() == expected.tolist()
    assert report.acceptance_length >= 2


def test_a_text_may_end_at_the_last_learned_position(oracle):
    stock, patched, report = trio("gpt2", n_positions=21)
    expected = oracle.learn(generate(stock, **ENDLESS), wrong=0.5)
    assert generate(patched, **ENDLESS).tolist() == expected.tolist()
    assert_drafted(report)


def test_random_calls_give_plain_decodings_text(oracle):
    """One model serves them all, so nothing may survive from a call to the next."""
    stock, patched, report = trio()
    undrafted, choose = plain(stock), random.Random(0)
    choices = {
        "repetition_penalty": [1.0, 1.0, 1.7, 0.6],
        "suppress_tokens": [None, list(range(40, 90))],
        "min_new_tokens": [None, 2, 7],
        "max_new_tokens": [9, 17],
    }
    filters = [{}, {"top_k": 0}, {"temperature": 0.7, "top_k": 5}, {"top_p": 0.8, "min_p": 0.1}]
    for seed in range(16):
        inputs = prompts([choose.randint(1, 9) for _ in range(choose.choice([1, 3]))], seed)
        options = {name: choose.choice(values) for name, values in choices.items()}
        options |= {"eos_token_id": choose.sample(range(3, 131), 12), **(sampling := choose.choice(filters))}
        expected = generate(undrafted if sampling else stock, inputs, do_sample=bool(sampling), **options)
        oracle.learn(expected, inputs, choose.choice([0, 0.3]), seed)
        actual = generate(patched, inputs, do_sample=bool(sampling), **options)
        assert actual.tolist() == expected.tolist(), (seed, options)
    assert_drafted(report, 16)
    assert report.acceptance_length > 2


@pytest.mark.parametrize("version", [{}, SECOND], ids=["dflash", "dflash2"])
def test_sampled_text_fits_the_targets_distribution(version):
    """Three tokens of a vocabulary of four, so that many of a random drafter's drafts are accepted."""
    stock, patched, report = trio(drafter=version, vocab_size=4)
    count, temperature, prompt = 1000, 1.5, torch.tensor([[1, 3]], device=stock.device)
    texts = torch.cartesian_prod(*[torch.arange(4, device=stock.device)] * 3)
    with torch.no_grad():
        logits = stock(torch.cat([prompt.expand(64, -1), texts], 1)).logits[:, 1:-1].double()
    chances = (logits / temperature).softmax(2).gather(2, texts[..., None]).prod(1)[:, 0]
    options = {"do_sample": True, "temperature": temperature, "max_new_tokens": 3, **ENDLESS}
    drawn = generate(patched, {"input_ids": prompt.expand(count, -1)}, **options)[:, 2:]
    observed, expected = (drawn[:, None] == texts).all(2).sum(0), chances * count
    rare = expected < 5
    observed, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (observed, expected + 1e-9))
    statistic = ((observed - expected) ** 2 / expected).sum()
    assert len(expected) > 15
    assert torch.special.gammaincc(statistic.new_tensor(len(expected) - 1) / 2, statistic / 2) > 1e-3
    assert_drafted(report)
    assert report.acceptance_length > 1.15


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_drafter_with_the_targets_distribution_is_always_accepted(dtype, request):
    """Drafts share the target's noise. The likeliest of eight equal tokens would be right once in eight."""
    if dtype is torch.float32:
        request.getfixturevalue("gated_kernels")
    _, patched, report = trio("gpt2", dtype, vocab_size=8, tie_word_embeddings=False)
    patched.lm_head.weight.data.zero_()
    inputs = {"input_ids": torch.ones(2, 3, dtype=torch.int64, device=patched.device)}
    text = generate(patched, inputs, do_sample=True, temperature=0.6, max_new_tokens=1 + 3 * BLOCK, **ENDLESS)
    assert len(text.unique()) > 5 and report.acceptance_length == BLOCK


def test_streamers_and_criteria_see_one_token_at_a_time(oracle):
    class Recorder(transformers.StoppingCriteria):
        def __init__(self):
            self.seen = []
            self.put, self.end = (lambda tokens: self.seen.append(tokens.tolist())), lambda: None

        def __call__(self, ids, scores):
            self.seen.append(ids.tolist())
            return torch.tensor([ids.shape[1] >= end for end in (13, 18, 16)], device=ids.device)

    stock, patched, report = trio()
    oracle.learn(generate(stock))
    recorders = Recorder(), Recorder(), Recorder(), Recorder()
    expected, actual = (
        generate(model, streamer=streamer, stopping_criteria=[criterion])
        for model, streamer, criterion in ((stock, *recorders[:2]), (patched, *recorders[2:]))
    )
    assert actual.tolist() == expected.tolist()
    assert [each.seen for each in recorders[2:]] == [each.seen for each in recorders[:2]]
    assert_drafted(report)


def test_a_returned_cache_holds_only_accepted_tokens(oracle):
    stock, patched, report = trio()
    inputs, options = prompts((6,)), {"return_dict_in_generate": True}
    expected = generate(stock, inputs, **options)
    oracle.learn(expected.sequences, inputs, wrong=0.4)
    actual = generate(patched, inputs, **options)
    caches = [output.get("past_key_values") or output["cache"] for output in (actual, expected)]
    for ours, theirs in zip(*(cache.layers for cache in caches), strict=True):
        torch.testing.assert_close(
            (ours.keys, ours.values), (theirs.keys, theirs.values), atol=1e-4, rtol=1e-4
        )
    assert_drafted(report)
