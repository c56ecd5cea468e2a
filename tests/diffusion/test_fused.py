"""`patch(model)` on DiffusionGemma: each step is checked against stock's own parts, and float64."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest import mock

import pytest
import torch
from diffusion_models import (
    CANVAS,
    STEPS,
    VOCAB,
    generate,
    generation,
    light_compiler,  # noqa: F401
    make_sure,
    processors,
    prompts,
    tiny,
    transformers,
    watching,
)
from machine import DEVICE

import logitless
from logitless.integrations.diffusion.steps import Fused
from logitless.verify.rule import relative_error

routes = pytest.mark.parametrize("route", ["fused", "from logits"])


def through(route):
    return {} if route == "fused" else {"logits_processor": processors()}


def true_logits(model, hidden, left, steps=STEPS):
    return 30 * (hidden.double() @ model.lm_head.weight.double().T / 30).tanh() / (0.4 + 0.4 * left / steps)


def assert_conditioned(model, steps, tolerance):
    for number, step in enumerate(steps):
        if number % STEPS == 0:
            assert not step.signal.any()
            continue
        probs = true_logits(model, steps[number - 1].hidden, STEPS - (number - 1) % STEPS).softmax(-1)
        assert relative_error(step.signal, probs @ model.lm_head.weight.double() * 32**0.5) < tolerance


@routes
def test_each_step_follows_from_the_last(route):
    model = tiny()
    report = logitless.patch(model)
    with watching(model) as steps:
        text = torch.tensor(generate(model, **through(route))[0], device=DEVICE)
    assert report.generations == {route: 1} and len(steps) == 2 * STEPS
    assert_conditioned(model, steps, 1e-4)
    last = [true_logits(model, steps[i].hidden, 1).argmax(-1) for i in (STEPS - 1, -1)]
    assert torch.equal(text, torch.cat([prompts(), *last], 1))

    sampler = generation.EntropyBoundSampler(generation.EntropyBoundSamplerConfig(0.1), CANVAS, VOCAB, STEPS)
    likely, accepted = [], []
    for number, (step, following) in enumerate(pairwise(steps[:STEPS])):
        logits = true_logits(model, step.hidden, STEPS - number)
        sampler.accept_canvas(step.canvas, step.canvas, logits, 0)
        accepted.append(sampler.accepted_token_mask)
        likely.append(logits.softmax(-1).gather(2, following.canvas[..., None])[..., 0] > 1e-3)
    likely, accepted = torch.stack(likely), torch.stack(accepted)
    assert 0.15 < accepted.double().mean() < 0.85
    assert likely[accepted].all() and likely[~accepted].double().mean() < 0.1
    noise = torch.stack([step.canvas for step in steps[1:STEPS]])[~accepted]
    assert noise.unique().numel() > 0.7 * len(noise)  # fresh on every step


def test_bfloat16_on_the_kernels(kernels):
    model = tiny(torch.bfloat16)
    report = logitless.patch(model)
    with watching(model) as steps, torch.inference_mode():
        generate(model, max_new_tokens=CANVAS)
    assert report.generations == {"fused": 1}
    assert_conditioned(model, steps, 0.01)


@pytest.mark.parametrize(("stretch", "packings"), [(0.01, 0), (3, 1)])
def test_the_head_is_packed_once_a_step_has_been_sharp(stretch, packings, monkeypatch):
    model, packed, stock = tiny(layers=1), [], Fused._packed
    monkeypatch.setattr(Fused, "_packed", lambda *given: packed.append(len(steps)) or stock(*given))
    model.model.decoder.norm.register_forward_hook(lambda *hooked: hooked[-1] * stretch)
    logitless.patch(model)
    with watching(model) as steps:
        generate(model)
    assert packed == [2] * packings


@routes
def test_draws_fit_the_models_distribution(route):
    model, batch = tiny(layers=1), 400
    model.lm_head.weight.mul_(0.4)
    logitless.patch(model)
    start = {
        "decoder_input_ids": torch.arange(CANVAS, device=DEVICE).repeat(batch, 1),
        "max_new_tokens": CANVAS,
    }
    with watching(model) as steps:
        generate(
            model, prompts(1).repeat(batch, 1), bound=1e9, max_denoising_steps=2, **start, **through(route)
        )
    probs, order = true_logits(model, steps[0].hidden[0], 2, 2).softmax(-1).sort(descending=True)
    counts = torch.nn.functional.one_hot(steps[1].canvas, VOCAB).sum(0).gather(1, order)
    bins = ((probs.cumsum(1) - probs) * 8).long().clamp(max=7)
    expected, found = (
        probs.new_zeros(CANVAS, 8).scatter_add(1, bins, x.double()) for x in (batch * probs, counts)
    )
    used = expected > 5
    freedom = used.sum() - CANVAS
    assert (
        freedom > 20 and ((found - expected) ** 2 / expected)[used].sum() < freedom + 4 * (2 * freedom) ** 0.5
    )


@routes
@pytest.mark.parametrize("finishing", [(1,), (0, 1, 2)])
@pytest.mark.parametrize("stability", [0, 2, None])
def test_sequences_finish_when_stocks_do(route, finishing, stability):
    model, options = tiny(), {"stability_threshold": stability, "confidence_threshold": 1e-4}
    make_sure(model, *finishing)
    expected = generate(model, **options)
    logitless.patch(model)
    text, tokens_per_forward, _ = generate(model, **options, **through(route))
    assert tokens_per_forward == expected[1] and text[1] == expected[0][1]


@routes
def test_a_finished_sequence_keeps_its_text_and_state(route):
    model = tiny()
    logitless.patch(model)
    hook = make_sure(model, 1)
    with watching(model) as steps:
        model.model.decoder.register_forward_hook(lambda *_: hook.remove() if len(steps) == 2 else None)
        text = generate(model, max_new_tokens=CANVAS, **through(route))[0]
    assert text[1][5:] == [7] * CANVAS and (true_logits(model, steps[-1].hidden[1], 1).argmax(-1) != 7).any()
    assert torch.equal(steps[2].canvas[1], steps[-1].canvas[1])
    assert torch.equal(steps[2].signal[1], steps[-1].signal[1])


@routes
def test_it_repeats_under_manual_seed(route):
    model = tiny()
    logitless.patch(model)
    start = {"decoder_input_ids": prompts()[:, :1].repeat(1, CANVAS), "max_new_tokens": CANVAS} | through(
        route
    )
    first = generate(model, **start)
    assert first == generate(model, **start) and first[0] != generate(model, seed=1, **start)[0]


def test_the_fused_step_never_calls_the_head_and_sees_new_weights():
    model = tiny()
    logitless.patch(model)
    generate(model)
    model.lm_head.weight.data.neg_()
    with (
        mock.patch("torch.nn.functional.linear", wraps=torch.nn.functional.linear) as linear,
        watching(model) as steps,
    ):
        generate(model)
    assert linear.called and all(len(call.args[1]) != VOCAB for call in linear.call_args_list)
    assert_conditioned(model, steps, 1e-4)


def test_the_callers_own_conditioning_and_mask():
    model = tiny()
    options = {
        "self_conditioning_logits": torch.randn(3, CANVAS, VOCAB, device=DEVICE),
        "max_new_tokens": CANVAS,
    }
    options["self_conditioning_mask"] = torch.tensor([True, False, True], device=DEVICE)
    with watching(model) as expected:
        generate(model, **options)
    logitless.patch(model)
    with watching(model) as steps:
        generate(model, **options)
    assert torch.equal(steps[0].signal, expected[0].signal)
    assert all(step.signal[0].any() and not step.signal[1].any() for step in steps)


@pytest.mark.parametrize("bitwise", [False, True])
def test_processors_apply_and_the_callers_lists_stay_as_they_were(bitwise):
    model, criteria = tiny(), transformers.StoppingCriteriaList()
    logitless.patch(model, bitwise=bitwise)
    odd = processors(
        lambda ids, scores: scores.masked_fill(torch.arange(VOCAB, device=DEVICE) % 2 == 0, -torch.inf)
    )
    text = generate(model, logits_processor=odd, stopping_criteria=criteria, eos_token_id=2)[0]
    assert all(token % 2 for row in text for token in row[5:]) and (len(odd), len(criteria)) == (1, 0)


@pytest.mark.parametrize("takes_logits", [False, True])
def test_streamers(takes_logits):
    model, streamer = tiny(), mock.Mock(_takes_logits=takes_logits)
    logitless.patch(model)
    text = generate(model, streamer=streamer)[0]
    draft = streamer.put_draft.call_args.kwargs
    assert (draft["logits"].argmax(-1) if takes_logits else draft["value"]).tolist() == [
        x[-CANVAS:] for x in text
    ]


@routes
def test_nan_raises(route):
    model = tiny()
    logitless.patch(model)
    model.model.decoder.norm.weight[3] = torch.nan
    with pytest.raises(RuntimeError, match="logits hold NaN"):
        generate(model, **through(route))


def replace_forward(model):
    inner = model.forward
    model.forward = lambda **inputs: inner(**inputs)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(-model.lm_head.weight)),
            "not tied",
        ),
        (lambda model: model.lm_head.register_forward_hook(lambda *_: None), "hooks on its output"),
        (lambda model: model.lm_head.register_forward_pre_hook(lambda *_: None), "hooks on its input"),
        (replace_forward, "forward has been replaced"),
    ],
)
@pytest.mark.parametrize("first", [False, True])
def test_an_unusual_head_gets_its_logits(change, reason, first):
    model = tiny(layers=1)
    if first:
        change(model)
    report = logitless.patch(model)
    if not first:
        change(model)
    generate(model, max_new_tokens=CANVAS)
    assert report.generations == {"from logits": 1} and reason in report.left_stock["fused step"]


def test_a_step_of_the_users_own_runs():
    model = tiny()
    expected, report = generate(model), logitless.patch(model)
    model._denoising_step = mock.Mock(wraps=model._denoising_step)
    assert generate(model) == expected and model._denoising_step.called
    assert report.stock_generations == {"the model has its own _denoising_step": 1}
    assert "own _denoising_step" in logitless.can_patch(model).left_stock["generate"]


@pytest.mark.parametrize("bitwise", [False, True])
def test_unpatch_and_other_models(bitwise):
    model, other = tiny(), tiny()
    expected, names = generate(model), set(vars(model))
    assert "generate" in logitless.can_patch(model).taken_over and set(vars(model)) == names
    report = logitless.patch(model, bitwise=bitwise)
    with pytest.raises(ValueError, match="unpatch it first"):
        logitless.patch(model, bitwise=not bitwise)
    ours = generate(model)
    assert generate(other) == expected and (ours == expected) is bitwise
    assert generate(copy.deepcopy(model)) == generate(pickle.loads(pickle.dumps(model))) == ours
    logitless.unpatch(model)
    assert set(vars(model)) == names and generate(model) == expected and report.generations.total() == 1


def test_calls_on_several_threads():
    model = tiny()
    make_sure(model, 0)
    logitless.patch(model)
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda batch: generate(model, prompts(batch)), (1, 2, 3)))
    assert all(text[0][5:] == [7] * 2 * CANVAS and rates[0] == CANVAS / 2 for text, rates, _ in found)


@pytest.mark.rare_build
@pytest.mark.usefixtures("light_compiler")
def test_a_static_cache_compiles_the_decoder_once():
    model, options = tiny(torch.bfloat16, 1), {"cache_implementation": "static", "max_new_tokens": CANVAS}
    model.lm_head.weight.mul_(2)
    logitless.patch(model)
    options["max_denoising_steps"] = 2
    eager, compiled = generate(model, disable_compile=True, **options), generate(model, **options)
    agreeing = (torch.tensor(eager[0]) == torch.tensor(compiled[0]))[:, 5:].double().mean()
    assert agreeing == 1 if DEVICE.type == "cpu" else agreeing > 0.5  # real kernels round differently
    with torch.compiler.set_stance("fail_on_recompile"):
        assert generate(model, **options) == compiled
