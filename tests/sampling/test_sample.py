"""`sample`, on both paths, against a full sort and against transformers' own filters."""

import pytest
import torch
from drawing import assert_fits, defined, each_filter, mixed, normal, path  # noqa: F401
from machine import DEVICE, GPU
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from logitless import sample
from logitless.kernels import hashing
from logitless.sampling import gumbel, row_seeds

both_paths = pytest.mark.usefixtures("path")
INF = torch.inf


def assert_as_defined(logits, **options):
    ours, truth = sample(logits, **{"seed": 0} | options, stats=True), defined(logits, **options)
    assert ours.ok.all() and torch.equal(ours.tokens, truth.tokens) and torch.equal(ours.argmax, truth.argmax)
    torch.testing.assert_close(ours.log_probs.double(), truth.log_probs, rtol=1e-5, atol=2e-6)
    torch.testing.assert_close(ours.entropy.double(), truth.entropy, rtol=1e-5, atol=2e-6)


@both_paths
@pytest.mark.parametrize(
    ("vocab", "dtype"),
    [(1, torch.float32), (507, torch.float16), (4224, torch.float32), (9001, torch.bfloat16)],
)
def test_every_filter_in_one_batch(vocab, dtype):
    assert_as_defined(
        normal(12, vocab, dtype=dtype, spread=3), **mixed(12), seed=-(2**62) - 7, step=2**31 + 1
    )


@both_paths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 3}, {"min_p": 0.01}])
def test_rows_at_every_alignment_with_their_best_at_an_edge(dtype, options):
    logits = normal(8, 383, dtype=dtype)
    logits[range(8), [0, 382, 127, 128, 255, 382, 0, 256]] = 4 + torch.arange(8, device=DEVICE).to(dtype) % 3
    ours, truth = sample(logits, seed=0, **options), defined(logits, **options)
    assert ours.ok.all() and torch.equal(ours.tokens, truth.tokens) and torch.equal(ours.argmax, truth.argmax)


@both_paths
@pytest.mark.parametrize("seed", range(3))
def test_random_options_on_coarse_logits_with_many_ties(seed):
    draw = torch.rand(4, 8, generator=torch.Generator().manual_seed(seed))
    logits = normal(8, 12_000, seed=seed, spread=2).round() / 2
    top_k = (12_000 ** draw[1] * (draw[1] > 0.2)).long()
    options = {"temperature": draw[0] * 2, "top_p": (draw[2] * 1.3).clamp(max=1), "seed": seed}
    assert_as_defined(logits, top_k=top_k, **options)
    assert_as_defined(logits[:2], top_k=5**seed + 1, top_p=0.9, min_p=0.3, seed=seed)


@each_filter
def test_draws_fit_transformers_distribution(filters):
    logits = normal(1, 300, spread=2)
    scores = TemperatureLogitsWarper(filters["temperature"] or 1e-3)(None, logits)
    for name, warper in (
        ("top_k", TopKLogitsWarper),
        ("top_p", TopPLogitsWarper),
        ("min_p", MinPLogitsWarper),
    ):
        scores = warper(filters[name])(None, scores) if name in filters else scores
    assert_fits(sample(logits.expand(20_000, -1), **filters, seed=1).tokens, scores[0].softmax(0))


def test_steps_and_neighbouring_seeds_are_independent():
    logits, counter = normal(1, 4).expand(8000, -1), torch.arange(8000, device=DEVICE)
    pairs = logits[0].softmax(0).outer(logits[0].softmax(0)).flatten()
    for options in ({"seed": counter}, {"seed": counter << 32}, {"seed": counter * 0, "step": counter}):
        tokens = sample(logits, **options).tokens
        assert_fits(tokens[::2] * 4 + tokens[1::2], pairs)


def test_a_huge_faint_tail_is_drawn_as_often_as_softmax_says():
    rows, vocab = (20_000, 2**18) if GPU else (1500, 2**15)
    logits = torch.zeros(1, vocab, device=DEVICE)
    logits[0, 5] = torch.tensor(vocab * 9.0).log()
    tokens = sample(logits.expand(rows, -1), seed=2).tokens
    assert_fits(torch.where(tokens == 5, 4, tokens * 4 // vocab), torch.tensor([0.025] * 4 + [0.9]))


def test_noise_is_finite_at_both_ends_and_resolves_the_far_tail():
    waits = gumbel.exponential(torch.tensor([0, 1, hashing.MASK]))
    assert waits.log().isfinite().all() and waits[0] < waits[1] < 2**-31


@both_paths
def test_a_row_with_its_own_seed_ignores_its_batch():
    logits, seeds = normal(6, 700), torch.tensor([5, 5, 2**40, -3, 9, 11])
    whole = sample(logits, seed=seeds, step=4, top_k=40).tokens
    assert torch.equal(sample(logits[[3, 1]], seed=seeds[[3, 1]], step=4, top_k=40).tokens, whole[[3, 1]])
    assert sample(logits[2], seed=2**40, step=4, top_k=40).tokens == whole[2]


@both_paths
def test_one_seed_gives_each_row_a_stream_and_no_seed_follows_torch():
    logits = torch.zeros(6, 1000, device=DEVICE)
    tokens = sample(logits, seed=3).tokens
    assert len(tokens.unique()) == 6
    assert torch.equal(sample(logits, seed=row_seeds(3, 6, DEVICE)).tokens, tokens)
    assert torch.equal(sample(logits, seed=torch.tensor(3)).tokens, tokens)
    torch.manual_seed(0)
    first, second = sample(logits).tokens, sample(logits).tokens
    torch.manual_seed(0)
    sample(logits, temperature=0)  # draws nothing
    assert torch.equal(sample(logits).tokens, first) and not torch.equal(first, second)


@both_paths
def test_bad_rows_are_flagged_and_leave_the_others_alone():
    logits = normal(7, 300)
    good = sample(logits, seed=0, top_k=9, top_p=0.9, stats=True)
    logits[1, 299], logits[2], logits[3, 7], logits[4] = torch.nan, -INF, INF, torch.nan
    ours = sample(
        logits, seed=0, top_k=9, top_p=0.9, temperature=torch.tensor([1, 1, 1, 1, 1, -1.0, 1]), stats=True
    )
    assert ours.ok.tolist() == [True] + [False] * 5 + [True]
    assert ((ours.tokens >= 0) & (ours.tokens < 300)).all() and ours.entropy[1:6].isnan().all()
    assert all(torch.equal(a[::6], b[::6]) for a, b in zip(ours, good, strict=True))


@both_paths
@pytest.mark.parametrize("mask", [-INF, torch.finfo(torch.float32).min])
def test_masked_logits_are_never_drawn(mask):
    logits = torch.full((12, 4500), mask, device=DEVICE)
    logits[:, [3, 200, 201]] = normal(12, 3)
    assert_as_defined(logits, **mixed(12))


@both_paths
def test_ties_go_to_the_lowest_id_and_top_k_keeps_exactly_k():
    logits = torch.zeros(24, 600, device=DEVICE)
    logits[:, [130, 20, 599, 400]] = 1
    for options in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0.0}):
        assert sample(logits[:2], **options, seed=0).tokens.tolist() == [20, 20]
    assert set(sample(logits, top_k=3, seed=0).tokens.tolist()) == {20, 130, 400}
    assert set(sample(logits * 0, top_k=2, seed=0).tokens.tolist()) == {0, 1}


@both_paths
def test_filters_at_their_neutral_values_remove_nothing():
    logits = normal(4, 900)
    plain = sample(logits, seed=0).tokens
    assert torch.equal(sample(logits, seed=0, top_p=torch.ones(4), top_k=2**40).tokens, plain)


@both_paths
def test_extreme_temperatures_and_tiny_entropies():
    assert_as_defined(normal(4, 700, spread=5) + 1000, temperature=[1e-20, 1e-2, 0.1, 1e4])


@both_paths
def test_layouts_shapes_and_options_by_sequence():
    logits = normal(301, 2, 3).permute(1, 2, 0)[..., 1:]
    ours = sample(logits, temperature=torch.tensor([0.0, 2.0]), seed=1)
    truth = defined(logits.reshape(6, 300), temperature=[0, 0, 0, 2, 2, 2], seed=1)
    assert ours.tokens.shape == (2, 3) and torch.equal(ours.tokens.flatten(), truth.tokens)
    assert_as_defined(normal(3, 302)[:, 1:])
    assert sample(logits[:0], top_k=3, stats=True).entropy.shape == (0, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be finite and at least 0"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_k": 1.5}, "top_k must be a whole number"),
        ({"top_k": torch.ones(2)}, "top_k must hold whole numbers"),
        ({"top_p": [0.5, 2]}, "top_p must be between 0 and 1"),
        ({"min_p": torch.zeros(3)}, r"min_p must be a number or one value a row, \(2,\)"),
        ({"seed": 2**64}, "seed must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sample(normal(2, 9), **options)


def test_bad_logits_are_named():
    for logits in (torch.zeros(2, 0), torch.zeros(2, 3).long(), [1.0]):
        with pytest.raises((TypeError, ValueError), match="logits must be"):
            sample(logits)


@both_paths
def test_compiled_and_inference_mode_equal_eager():
    def draw(logits, step):
        return sample(logits, top_k=5, seed=4, step=step, stats=True)

    logits, compiled = (
        normal(3, 300).requires_grad_(),
        torch.compile(draw, fullgraph=True, backend="aot_eager"),
    )
    for step in range(3):
        eager = draw(logits, step)
        with torch.inference_mode():
            assert all(map(torch.equal, compiled(logits, step), eager))


@pytest.mark.gpu
def test_a_graph_draws_afresh_without_a_sync(kernels):
    logits, step = torch.zeros(8, 50_257, device=DEVICE), torch.zeros((), dtype=torch.int64, device=DEVICE)
    sample(logits)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        unseeded, stepped = sample(logits, top_p=0.9).tokens, sample(logits, seed=1, step=step).tokens
    graph.replay()
    first = unseeded.clone()
    step += 1
    graph.replay()
    assert (first != unseeded).all() and torch.equal(stepped, sample(logits, seed=1, step=1).tokens)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(kernels):
    logits = torch.zeros(8200, 2**18, dtype=torch.bfloat16, device=DEVICE)
    logits[-6:] = normal(6, 2**18, spread=3)
    seeds = torch.arange(8200, device=DEVICE)
    ours = sample(logits, seed=seeds, top_k=50, top_p=0.9)
    assert torch.equal(ours.tokens[-6:], defined(logits[-6:], seed=seeds[-6:], top_k=50, top_p=0.9).tokens)
