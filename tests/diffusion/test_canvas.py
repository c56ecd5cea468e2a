"""Acceptance, renoising and the stop, on both paths, against loops over Python numbers."""

import math

import pytest
import torch
from machine import DEVICE

from logitless.sampling import canvas, canvas_selftest, row_seeds, sample


def whole(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def accepted_by_hand(entropies, bound):
    accepted, total = [False] * len(entropies), 0.0
    for entropy, position in sorted((x, i) for i, x in enumerate(entropies) if math.isfinite(x)):
        accepted[position] = total <= bound
        total += entropy
    return accepted


@pytest.mark.parametrize("length", [1, 2, 17, 256, 531])
def test_acceptance(path, length):
    entropy = whole(64, 3, length, seed=length) ** 2 / 2**16  # with ties, and exact sums
    for bound in (0, 2**-4, 1.5, math.inf):
        expected = [accepted_by_hand(row, bound) for row in entropy.tolist()]
        assert canvas.accept(entropy, entropy_bound=bound).tolist() == expected


def test_the_surest_position_is_accepted_however_unsure(path):
    assert canvas.accept(torch.tensor([9.0, 7.0, 7.0], device=DEVICE)).tolist() == [False, True, False]


def test_positions_that_are_not_finite_are_left_out(path):
    entropy = torch.tensor([[math.nan, 0.06, math.inf, -math.inf, 0.05, 0.2], [math.nan] * 6], device=DEVICE)
    assert canvas.accept(entropy).int().tolist() == [[0, 1, 0, 0, 1, 0], [0] * 6]


def test_renoising_keeps_what_was_accepted_and_is_uniform_elsewhere(path):
    tokens, accepted = whole(50, 8, 1001) + 100, whole(4, 8, 1001, seed=1) == 0
    found = canvas.renoise(tokens, accepted, vocab=37, seed=3)
    assert torch.equal(found[accepted], tokens[accepted])
    counts = found[~accepted].bincount().double()
    assert len(counts) == 37
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 68  # chi-squared's 99.9th percentile


def test_a_huge_vocabulary_is_drawn_evenly(path):
    tokens, vocab = whole(1, 8000), 3 * 2**29  # 32 bits would give its lower two thirds 75%
    found = canvas.renoise(tokens, tokens > 0, vocab=vocab, seed=0)
    assert found.max() < vocab and abs((found < 2**30).double().mean() - 2 / 3) < 0.02


def test_seeds_and_steps(path):
    tokens = whole(1, 2, 40)

    def noise(**options):
        return canvas.renoise(tokens, tokens > 0, vocab=2**20, **options)

    first = noise(seed=5, step=1)
    assert first.unique().numel() == 80
    assert torch.equal(first, noise(seed=torch.tensor(5, device=DEVICE), step=torch.tensor(1, device=DEVICE)))
    assert torch.equal(first, noise(seed=row_seeds(5, 80, DEVICE).view(2, 40), step=1))
    assert (first != noise(seed=5, step=2)).all() and (first != noise(seed=6, step=1)).all()
    torch.manual_seed(0)
    unseeded = noise(), noise()
    torch.manual_seed(0)
    assert torch.equal(unseeded[0], noise()) and not torch.equal(*unseeded)


def test_renoising_is_independent_of_the_draw_with_the_same_seed(monkeypatch):
    monkeypatch.setenv("LOGITLESS", "0")
    drawn = sample(torch.zeros(4000, 2, device=DEVICE), seed=1).tokens
    assert abs((canvas.renoise(drawn, drawn < 0, vocab=2, seed=1) == drawn).double().mean() - 0.5) < 0.03


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_the_stop(path, steps):
    history, seen, answers = torch.full((steps, 4, 300), -1, device=DEVICE), [], []
    argmax = whole(100, 4, 300)
    for step in range(12):
        argmax[step % 4, -1 - step] += step % 3 == 0
        entropy = whole(100, 4, 300, seed=step) * (whole(3, 4, 1, seed=step) + 3) * 2.25e-5
        seen.append(argmax.tolist())
        expected = [
            step >= steps
            and all(old[i] == seen[-1][i] for old in seen[step - steps :])
            and sum(row) / 300 < 0.005
            for i, row in enumerate(entropy.tolist())
        ]
        assert canvas.should_stop(argmax, entropy, history).tolist() == expected
        answers += expected
    assert 4 < sum(answers) < 44


def test_nan_never_stops(path):
    argmax, entropy = whole(9, 2, 3), torch.tensor([[0, math.nan, 0], [0, 0, 0]], device=DEVICE)
    assert canvas.should_stop(argmax, entropy, argmax[None].clone()).tolist() == [False, True]


def step(tokens, entropy, history, number):
    accepted = canvas.accept(entropy)
    renoised = canvas.renoise(tokens, accepted, vocab=1000, seed=1, step=number)
    return accepted, renoised, canvas.should_stop(tokens, entropy, history)


def inputs(*shape):
    history = torch.full((1, *shape), -1, device=DEVICE)
    return whole(1000, *shape), whole(32, *shape) / 4096, history, torch.tensor(0, device=DEVICE)


def assert_equal(found, expected):
    assert all(torch.equal(a, b) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("shape", [(70,), (2, 3, 70), (0, 70)])
def test_any_leading_shape_and_strides(path, shape):
    tokens, entropy, *rest = inputs(*shape)
    found = step(
        tokens.repeat_interleave(2, -1)[..., ::2], entropy.repeat_interleave(2, -1)[..., 1::2], *rest
    )
    assert [x.shape for x in found] == [shape, shape, shape[:-1]]
    assert_equal(found, step(*inputs(*shape)))


def test_under_torch_compile_and_inference_mode(path):
    compiled, ours, eager = (
        torch.compile(step, fullgraph=True, backend="aot_eager"),
        inputs(2, 70),
        inputs(2, 70),
    )
    for _ in range(2):
        with torch.inference_mode():
            expected = step(*eager)
        assert_equal(compiled(*ours), expected)
    assert expected[2].all()


@pytest.mark.gpu
def test_in_a_graph(path):
    ours, eager, graph = inputs(2, 256), inputs(2, 256), torch.cuda.CUDAGraph()
    step(*inputs(2, 256))
    with torch.cuda.graph(graph):
        found = step(*ours)
    for _ in range(2):
        graph.replay()
        assert_equal(found, step(*eager))
        ours[3].add_(1), eager[3].add_(1)


def test_the_kernels_serve_once_they_pass_their_self_test(gated_kernels):
    assert canvas_selftest.canvas_path(torch.ones(1, device=DEVICE)).__name__.endswith("kernels")


@pytest.mark.parametrize("name", ["accept", "renoise", "should_stop"])
def test_the_self_test_rejects_a_broken_kernel(gated_kernels, monkeypatch, name):
    from logitless.sampling import canvas_kernels

    sound = getattr(canvas_kernels, name)
    monkeypatch.setattr(canvas_kernels, name, lambda *arguments: sound(*arguments).roll(1))
    assert not all(result.passed for result in canvas_selftest.self_test("", DEVICE).values())


IDS, REAL, PAST = torch.zeros(2, 3).long(), torch.zeros(2, 3), torch.zeros(1, 2, 3).long()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: canvas.accept(IDS), "entropy must hold floating"),
        (lambda: canvas.accept(REAL[:, :0]), r"entropy must be \[..., length\]"),
        (lambda: canvas.accept(REAL, entropy_bound=math.nan), "entropy_bound must be at least 0"),
        (lambda: canvas.accept(REAL, entropy_bound=REAL), "entropy_bound must be a number"),
        (lambda: canvas.renoise(IDS, IDS, vocab=5), "accepted must be torch.bool"),
        (lambda: canvas.renoise(IDS, IDS[0] > 0, vocab=5), r"accepted must be \[2, 3\]"),
        (lambda: canvas.renoise(IDS, IDS > 0, vocab=0), "vocab must be"),
        (lambda: canvas.renoise(IDS, IDS.bool().to("meta"), vocab=5), "accepted is on meta"),
        (lambda: canvas.should_stop(IDS, REAL, IDS), r"history must be \[steps, 2, 3\]"),
        (lambda: canvas.should_stop(IDS, REAL, PAST.expand(2, 2, 3)), "must be contiguous"),
        (lambda: canvas.should_stop(IDS, REAL, PAST, confidence_threshold=-1), "confidence_threshold"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
