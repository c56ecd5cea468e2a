"""Which calls a drafter serves, when it is dropped, and what is refused."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from drafters import SECOND
from integrations.generating import assert_same_text, assert_served, decoding, generate, prompts
from speculation.speculating import BLOCK, Oracle, drafter_of, plain, trio

import logitless
from logitless.dflash import storage
from logitless.dflash.speculation import Speculator
from logitless.dflash.speculation_account import Machine
from logitless.integrations.model_patch import patch_of
from logitless.integrations.taps import target_of

ENDLESS = {"eos_token_id": None, "pad_token_id": 0}


def without_launches(monkeypatch):
    """Reckon a tiny model's time as a large one's is."""
    monkeypatch.setattr(Machine, "of", lambda *_: Machine(0, 100))


@pytest.mark.parametrize("version", [{}, SECOND], ids=["dflash", "dflash2"])
def test_a_larger_batch_verifies_less_of_each_block(version, monkeypatch):
    without_launches(monkeypatch)
    small = {"block_size": 12, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 8}
    oracle, (stock, patched, report) = (
        Oracle(monkeypatch),
        trio(drafter=version | small, num_hidden_layers=12),
    )
    lengths = []
    for batch in (1, 12, 50):
        inputs, report.rounds, report.round_tokens = prompts([3] * batch), 0, 0
        expected = oracle.learn(generate(stock, inputs, max_new_tokens=25, **ENDLESS), inputs)
        assert generate(patched, inputs, max_new_tokens=25, **ENDLESS).tolist() == expected.tolist()
        lengths.append(report.acceptance_length)
    assert lengths == [12, 8, 4]


def test_a_useless_drafter_is_dropped_and_the_text_goes_on():
    stock, patched, report = trio()
    options = {"max_new_tokens": 60, "repetition_penalty": 1.3, **ENDLESS}
    assert_same_text(stock, patched, **options)
    assert report.drafters_dropped == 1 and 3 * 5 <= report.rounds <= 3 * 14
    assert "1 dropped the drafter" in str(report)
    first = report.rounds
    assert_same_text(stock, patched, **options)
    assert report.rounds == 2 * first  # each call judges afresh, and alike


def test_a_good_drafter_is_kept_unless_one_sequence_holds_the_batch_back(monkeypatch):
    oracle, (stock, patched, report) = Oracle(monkeypatch), trio()
    expected = oracle.learn(generate(stock, max_new_tokens=80, **ENDLESS))
    for dropped in (0, 1):
        assert generate(patched, max_new_tokens=80, **ENDLESS).tolist() == expected.tolist()
        assert report.drafters_dropped == dropped
        oracle.texts[3][1] = 0


def test_a_sequence_that_is_done_early_waits_within_the_models_positions(monkeypatch):
    oracle, (stock, patched, report) = Oracle(monkeypatch), trio("gpt2", n_positions=51)
    expected = oracle.learn(generate(stock, max_new_tokens=40, **ENDLESS))
    oracle.texts[3][1] = 0
    assert generate(patched, max_new_tokens=40, **ENDLESS).tolist() == expected.tolist()
    assert report.drafters_dropped == 1


UNDRAFTED = {
    "each step's logits": {"return_dict_in_generate": True, "output_scores": True},
    "logits processor": {"logits_processor": [transformers.NoRepeatNGramLogitsProcessor(2)]},
    "batch's cache": {"return_dict_in_generate": True},
    "outgrow the model's positions": {"max_new_tokens": 100, "eos_token_id": list(range(70))},
    "this batch size": {"inputs": prompts([2] * 400), "max_new_tokens": 2},
}


@pytest.mark.parametrize("reason", UNDRAFTED)
def test_other_calls_go_without_the_drafter_and_are_counted(reason, monkeypatch):
    without_launches(monkeypatch)
    stock, patched, report = trio("gpt2", n_positions=64)
    assert_same_text(stock, patched)
    rounds = report.rounds
    expected, actual = (generate(model, **UNDRAFTED[reason]) for model in (stock, patched))
    assert getattr(actual, "sequences", actual).tolist() == getattr(expected, "sequences", expected).tolist()
    assert report.rounds == rounds and report.undrafted_generations.total() == 1 and reason in str(report)
    assert_same_text(stock, patched)
    assert report.rounds == 2 * rounds
    assert_served(report, 3)


def test_a_drafter_that_does_not_fit_is_left_out(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("logitless.dflash.speculation.open_context", fail)
    stock, patched, report = trio()
    assert_same_text(stock, patched)
    assert_served(report)
    assert report.undrafted_generations == {"the drafter does not fit in memory": 1}


@pytest.mark.parametrize("version", [{}, SECOND], ids=["dflash", "dflash2"])
def test_drafts_that_are_not_finite_are_reported_and_harmless(version):
    stock = decoding()
    patched, drafter = copy.deepcopy(stock), drafter_of(stock, **version)
    drafter.fc.weight[0, 0] = torch.nan
    report = logitless.patch(patched, drafter=drafter)
    assert_same_text(stock, patched, prompts((4, 6)))
    assert report.non_finite_rounds == report.rounds > 0 and "not finite" in str(report)


def test_a_float16_targets_drafter_does_not_overflow():
    model = decoding("gpt2", torch.float16)
    drafter = drafter_of(model)
    drafter.fc.weight.mul_(1e6)
    report = logitless.patch(model, drafter=drafter)
    generate(model)
    assert report.rounds and not report.non_finite_rounds


def test_a_target_without_a_token_raises():
    _, patched, _ = trio()
    patched.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RuntimeError, match="no token can be chosen"):
        generate(patched)


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        ("llama", {"vocab_size": 99, "num_target_layers": 3}, {}, "depth 3, not 2; vocabulary 99, not 131"),
        ("llama", {"target_fingerprint": "0" * 16}, {}, "fingerprint 0000"),
        ("llama", {}, {"bitwise": True}, "bitwise=True"),
        ("mamba", {}, {}, "cannot be static"),
    ],
)
def test_a_drafter_that_cannot_serve_is_refused_and_the_model_untouched(family, changes, options, message):
    model = decoding(family)
    with pytest.raises(ValueError, match=message):
        logitless.patch(model, drafter=drafter_of(model, **changes), **options)
    assert patch_of(model) is None


def test_what_is_no_drafter_is_refused(tmp_path):
    model = decoding()
    with pytest.raises(TypeError, match="drafter must be"):
        logitless.patch(model, drafter=decoding())
    with pytest.raises(FileNotFoundError, match="is not a drafter"):
        logitless.patch(model, drafter=tmp_path)


def test_a_sidecar_is_added_by_name_and_left_out_once_the_target_has_changed(tmp_path):
    stock = decoding()
    patched, path = plain(stock), tmp_path / storage.SIDECAR_NAME
    generate(patched)
    storage.save_sidecar(storage.packed(drafter_of(stock), target_of(stock), 4), path)
    report = logitless.patch(patched, drafter=tmp_path)
    assert report is logitless.patch(patched) and report.taken_over["drafts"].endswith("in 4 bits")
    assert_same_text(stock, patched)
    assert report.rounds
    for model in (stock, patched):
        model.train().eval().lm_head.weight.data.neg_()
    assert_same_text(stock, patched)
    assert report.undrafted_generations == {f"{path} is for another target": 1}


def test_a_packed_drafter_is_unpacked_for_large_batches_and_without_kernels(always_pays, monkeypatch):
    stock = decoding()
    patched, drafter = copy.deepcopy(stock), storage.packed(drafter_of(stock, **SECOND), target_of(stock), 4)
    report, keys = logitless.patch(patched, drafter=drafter), []
    for batch, obstacle, bits in ((1, None, 8), (9, None, None), (2, None, 8), (2, "no Triton", None)):
        monkeypatch.setattr("logitless.dflash.speculation.unsupported", lambda *_, reason=obstacle: reason)
        assert_same_text(stock, patched, prompts([5] * batch))
        engine = patch_of(patched).kept._engine
        assert engine.drafting.drafter.fc.bits == bits and drafter.fc.bits == 8
        keys.append(engine.context.keys[0][0, :, :5])
    torch.testing.assert_close(keys[1], keys[0], atol=1e-3, rtol=1e-3)
    assert not report.undrafted_generations


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_has_the_drafter(duplicate):
    stock, patched, report = trio()
    generate(patched)
    twin = duplicate(patched)
    assert_same_text(stock, twin)
    assert logitless.patch(twin).rounds == 2 * report.rounds


@pytest.mark.parametrize("release", [torch.nn.Module.eval, torch.nn.Module.cpu, logitless.unpatch])
def test_the_drafters_memory_goes_with_the_decoders(release):
    _, patched, _ = trio()
    generate(patched)
    engine = patch_of(patched).kept._engine
    held = [weakref.ref(part) for part in (engine, engine.context, engine.drafting.drafter.fc.weight)]
    del engine
    gc.disable()
    try:
        patched.train() if release is torch.nn.Module.eval else release(patched)
        assert [part() for part in held] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("version", [{}, SECOND], ids=["dflash", "dflash2"])
def test_the_context_is_the_drafters_own_reading_of_the_text_as_the_cache_grows(version, oracle, monkeypatch):
    monkeypatch.setattr("logitless.decode.engine._RESERVED_TOKENS", 8)
    monkeypatch.setattr("logitless.decode.engine.Engine._capacity_for", lambda self, slots: slots)
    stock, patched, _ = trio(drafter=version)
    inputs = prompts((5, 2))
    text = oracle.learn(generate(stock, inputs, max_new_tokens=40, **ENDLESS), inputs, wrong=0.3)
    assert generate(patched, inputs, max_new_tokens=40, **ENDLESS).tolist() == text.tolist()
    engine = patch_of(patched).kept._engine
    assert isinstance(engine, Speculator) and 44 + BLOCK > engine.capacity - 2 * BLOCK > 5 + 8
    for row, tokens in enumerate((text[:1, :-1], text[1:, 3:-1])):
        with torch.no_grad():
            taps = stock(tokens, output_hidden_states=True).hidden_states[1]
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        ((keys, _),) = engine.drafting.drafter.keys_and_values(taps, positions)
        torch.testing.assert_close(
            engine.context.keys[0][row, :, : len(taps[0])], keys[0], atol=1e-3, rtol=1e-3
        )
