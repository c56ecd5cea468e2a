"""A round's own kernels, and whole rounds on the Triton paths."""

import random

import pytest
import torch
from drafters import SECOND
from integrations.generating import assert_served, generate, prompts
from machine import DEVICE
from speculation.speculating import plain, trio

from logitless.decode.engine import FAILED, RUNNING, STOPPED
from logitless.dflash import speculation_reference, speculation_selftest
from logitless.integrations.model_patch import patch_of

STOP = 2


def accepted_by_hand(length, status, newest, read, drawn, ok, end):
    tokens = []
    for row, token in enumerate(drawn):
        if status != RUNNING or (row and read[row] != newest):
            break
        length, newest = length + 1, token
        tokens.append(token)
        status = FAILED if not ok[row] else STOPPED if token == STOP or length == end else RUNNING
    return [length, status, *tokens, *[newest] * (len(drawn) - len(tokens))]


@pytest.mark.parametrize("rows", [1, 2, 5, 256])
@pytest.mark.parametrize("path", ["portable", "triton"])
def test_acceptance_follows_a_loop_over_the_rows(path, rows, request):
    module = speculation_reference
    if path == "triton":
        request.getfixturevalue("gated_kernels")
        module = speculation_selftest.round_path(DEVICE)
        assert module is not speculation_reference
    choose, cases = random.Random(rows), []
    for _ in range(30):
        drawn = choose.choices(range(3), [rows, rows, 1], k=rows)
        read = [0, *(token ^ (choose.random() < 0.7 / rows) for token in drawn[:-1])]
        ok = [choose.random() > 0.2 / rows for _ in drawn]
        status, length = choose.choice([RUNNING] * 6 + [STOPPED, FAILED]), choose.randrange(2**33)
        cases.append((length, status, 1, read, drawn, ok, length + choose.randint(1, 2 * rows)))
    *state, read, drawn, ok, ends = (
        torch.tensor(column, device=DEVICE) for column in zip(*cases, strict=True)
    )
    state, status_after = torch.stack(state), torch.tensor([RUNNING, RUNNING, STOPPED], device=DEVICE)
    outcome = module.accept(state, read, drawn, ok, None, status_after, ends)
    assert outcome.T.tolist() == [[*accepted_by_hand(*case), 0] for case in cases]
    assert state.tolist() == outcome[[0, 1, -2]].tolist()


def test_the_self_test_notices_noise_of_the_wrong_position(gated_kernels, monkeypatch):
    assert all(
        result.passed for *_, test in speculation_selftest.checks(DEVICE) for result in test().values()
    )
    right = speculation_reference.draft_noise
    monkeypatch.setattr(speculation_reference, "draft_noise", lambda a, b, c, d: right(a, b, c + 1, d))
    assert not speculation_selftest.self_test("", DEVICE)["draft noise"].passed


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "version"), [("gpt2", SECOND), ("qwen3", {})])
def test_bfloat16_rounds_are_one_graph_and_choose_the_targets_tokens(family, version, oracle):
    stock, patched, report = trio(family, torch.bfloat16, version)
    inputs, options = prompts((9, 9)), {"max_new_tokens": 40, "eos_token_id": None, "pad_token_id": 0}
    oracle.learn(generate(plain(stock), inputs, **options), inputs, wrong=0.2)
    text = generate(patched, inputs, **options)
    assert generate(patched, inputs, **options).tolist() == text.tolist()
    with torch.no_grad():
        logits = stock.float()(text[:, :-1]).logits[:, 8:]
    assert (logits.amax(2) - logits.gather(2, text[:, 9:, None])[..., 0]).max() < 0.1 * logits.std()
    assert_served(report, 2)
    engine = patch_of(patched).kept._engine
    assert len(engine._graphs) == 1 and type(engine.context).__name__ == "FusedContext"
    with torch.no_grad():
        taps = stock(text[:, :-1], output_hidden_states=True).hidden_states[1]
    ((_, values),) = engine.drafting.drafter.keys_and_values(
        taps, torch.arange(48, device=DEVICE).expand(2, -1)
    )
    assert (engine.context.values[0][:, :, :48] - values).norm(dim=-1).max() < 0.1 * values.norm(
        dim=-1
    ).mean()
    assert report.acceptance_length > 1.1 and not report.non_finite_rounds
