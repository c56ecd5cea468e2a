"""`denoise` by each route, against float64 and stock's roundings."""

import pytest
import torch
from drawing import assert_fits, normal, options_for
from judging import assert_passes, poisoned_buffers
from machine import DEVICE, GPU

from logitless import PackedHead, denoise
from logitless.head import Head
from logitless.sampling.denoising import portable

BF16 = torch.bfloat16


@pytest.fixture
def route(engine, monkeypatch):
    """A `denoise` of plain tensors that takes this route, in slices of four tiles."""
    if engine != "portable":
        monkeypatch.setattr("logitless.sampling.denoising.engine.SLICE", 512)

    def run(hidden, weight, bias=None, logit_scale=1.0, softcap=None, **options):
        head = {"bias": bias, "logit_scale": logit_scale, "softcap": softcap}
        with poisoned_buffers():
            if engine == "screened":
                return denoise(hidden, PackedHead(weight, bits=8, **head), method="screened", **options)
            return denoise(hidden, weight, **head, **options)

    return run


def problem(rows, dim, vocab, spread=4.0, dtype=BF16):
    return normal(rows, dim, dtype=dtype), normal(vocab, dim, seed=1, dtype=dtype, spread=spread / dim**0.5)


def assert_faithful(ours, head, hidden, **options):
    own = options_for(hidden, **options)
    truth, stock = (portable.defined(head, hidden, own, dtype) for dtype in (torch.float64, hidden.dtype))
    assert torch.equal(ours.tokens, truth.tokens) and torch.equal(ours.argmax, truth.argmax)
    assert_passes("entropy", ours.entropy, stock.entropy, truth.entropy)
    assert_passes("soft embeddings", ours.soft_embeddings, stock.soft_embeddings, truth.soft_embeddings)


def test_the_definition_is_softmax_times_the_embeddings():
    hidden, weight = (x.double() for x in problem(5, 16, 50))
    ours = portable.defined(Head(weight, softcap=9.0), hidden, options_for(hidden, temperature=0.5))
    logits = 9 * torch.tanh(hidden @ weight.T / 9) / 0.5
    torch.testing.assert_close(ours.soft_embeddings, logits.softmax(1) @ weight)
    torch.testing.assert_close(ours.entropy, torch.distributions.Categorical(logits=logits).entropy())


@pytest.mark.parametrize(
    ("rows", "dim", "vocab", "spread", "dtype"),
    [(9, 300, 1300, 4.0, BF16), (3, 67, 507, 0.3, torch.float16), (1, 32, 1, 1.0, BF16)],
)
def test_ragged_sizes_peaked_and_flat(route, rows, dim, vocab, spread, dtype):
    hidden, weight = problem(rows, dim, vocab, spread, dtype)
    ours = route(hidden, weight, temperature=0.6, seed=3, step=2)
    assert_faithful(ours, Head(weight), hidden, temperature=0.6, seed=3, step=2)


def test_bias_scale_cap_and_a_temperature_a_sequence(route):
    (hidden, weight), bias = problem(12, 64, 700), normal(700, dtype=BF16)
    temperature = torch.tensor([0.0, 0.4, 0.8], device=DEVICE)
    ours = route(
        hidden.view(3, 4, 64),
        weight,
        bias=bias,
        logit_scale=-2.0,
        softcap=30.0,
        temperature=temperature,
        seed=0,
    )
    assert ours.soft_embeddings.shape == (3, 4, 64) and ours.soft_embeddings.dtype == BF16
    assert (ours.entropy[0] == 0).all() and torch.equal(ours.soft_embeddings[0], weight[ours.argmax[0]])
    flat = ours._make(x.flatten(0, 1) for x in ours)
    assert_faithful(
        flat, Head(weight, bias, -2.0, 30.0), hidden, temperature=temperature.repeat_interleave(4)
    )


def test_more_rows_than_a_canvas_and_none(route, monkeypatch):
    monkeypatch.setattr("logitless.sampling.denoising.engine.CANVAS", 4)
    hidden, weight = problem(10, 32, 300)
    assert_faithful(route(hidden, weight, temperature=1.0, seed=0), Head(weight), hidden)
    assert route(hidden[:0], weight, temperature=1.0).soft_embeddings.shape == (0, 32)


def test_masked_slices_ties_and_a_row_of_nan(route):
    hidden, weight = problem(4, 32, 1100)
    weight[900:] = weight[700:900]
    bias = torch.zeros(1100, device=DEVICE, dtype=BF16)
    bias[:700] = -torch.inf
    good = route(hidden, weight, bias=bias, temperature=0.5, seed=0)
    assert_faithful(good, Head(weight, bias), hidden, temperature=0.5)
    hidden[1, 0] = torch.nan
    ours = route(hidden, weight, bias=bias, temperature=0.5, seed=0)
    assert ours.entropy.isnan().tolist() == ours.soft_embeddings.isnan().any(1).tolist() == [0, 1, 0, 0]
    assert 0 <= ours.tokens[1] < 1100 and torch.equal(ours.tokens[2:], good.tokens[2:])


def test_the_screen_draws_few_entries_and_keeps_small_entropies(kernels):
    from logitless.sampling.denoising import engine

    hidden, weight = problem(8, 128, 6000, spread=2.0)
    hidden = (weight[:8].float() * torch.linspace(4.5, 7, 8, device=DEVICE)[:, None]).to(BF16)
    hidden[0] = weight[0] * 6 + weight[1] * 5.5
    head, counts = PackedHead(weight, bits=8), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    options = options_for(hidden, temperature=0.8)
    ours, again = (engine.denoise(head.head, head.codes, hidden, options, counts) for _ in range(2))
    assert counts[0] < 3000 and all(map(torch.equal, ours, again))
    truth = portable.defined(head.head, hidden, options)
    assert truth.entropy.min() < 1e-3 and torch.equal(ours.tokens, truth.tokens)
    torch.testing.assert_close(ours.entropy.double(), truth.entropy, rtol=0.05, atol=1e-4)


@pytest.mark.parametrize("packed", [False, True] if GPU else [False])
def test_draws_fit_the_softmax(packed):
    hidden, weight = problem(1, 32, 300, spread=1.5)
    head = PackedHead(weight, bits=8) if packed else weight
    tokens = denoise(hidden.expand(10_000, -1), head, temperature=0.7, seed=0).tokens
    assert_fits(tokens, (hidden.double() @ weight.double().T / 0.7)[0].softmax(0))


def test_compiled_equals_eager():
    hidden, weight = problem(4, 32, 200)

    def step(rows):
        return denoise(rows, weight, temperature=0.5, seed=1)

    assert all(
        map(torch.equal, torch.compile(step, fullgraph=True, backend="aot_eager")(hidden), step(hidden))
    )


def test_bad_arguments_are_named():
    hidden, weight = problem(2, 32, 200)
    for head, options, message in [
        (weight, {"method": "screened"}, "needs a PackedHead"),
        (weight, {"method": "fast"}, "method must be one of"),
        (PackedHead(weight), {"softcap": 30.0}, "give bias, logit_scale and softcap to the PackedHead"),
    ]:
        with pytest.raises(ValueError, match=message):
            denoise(hidden, head, temperature=1.0, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_a_graph_follows_its_temperature_and_step(kernels, packed):
    hidden, weight = problem(256, 512, 140_000, spread=5.0)
    head = PackedHead(weight, bits=8) if packed else weight
    temperature, step = torch.ones((), device=DEVICE), torch.zeros((), dtype=torch.int64, device=DEVICE)
    denoise(hidden, head, temperature=temperature, seed=0, step=step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours = denoise(hidden, head, temperature=temperature, seed=0, step=step)
    temperature.fill_(0.5), step.fill_(7)
    graph.replay()
    assert_faithful(ours, Head(weight), hidden, temperature=0.5, step=7)
