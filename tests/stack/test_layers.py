"""The fused layers against their reference."""

import random

import pytest
import torch
from machine import DEVICE, GPU

from logitless.decode.stack import reference, selftest, tiles
from logitless.decode.stack.cached import attend_cached
from logitless.decode.stack.layers import Attention, Cache
from logitless.verify.rule import compare

fused = pytest.importorskip("logitless.decode.stack.fused", reason="needs Triton")
pytestmark = pytest.mark.usefixtures("gated_kernels")

SMALL = {"width": 48, "inner": 40, "heads": (2, 1, 16)}


def problem(lengths, rows, capacity, dtype=torch.bfloat16, **options):
    """Slots past each length hold NaN."""
    options = SMALL | options
    stack = selftest.random_stack(DEVICE, dtype, positions=capacity, **options)
    generator, (_, heads, width) = torch.Generator().manual_seed(2), options["heads"]
    embedded = torch.randn(len(lengths), rows, options["width"], generator=generator)
    cached = torch.randn(len(stack.layers), 2, len(lengths), heads, capacity, width, generator=generator)
    for sequence, length in enumerate(lengths):
        cached[:, :, sequence, :, length:] = torch.nan
    return stack, embedded.to(DEVICE, dtype), cached.to(DEVICE, dtype), torch.tensor(lengths, device=DEVICE)


def outcome(run, stack, embedded, cached, lengths, taps=(), dtype=None):
    cached = cached.to(dtype, copy=True)
    return *run(stack, embedded.to(dtype), [Cache(*pair) for pair in cached], lengths, taps), cached


def assert_accurate(*arguments):
    hidden, taps, cached = zip(
        outcome(fused.run, *arguments, (0,)),
        outcome(reference.run, *arguments, (0,)),
        outcome(reference.run, *arguments, (0,), torch.float32),
        strict=True,
    )
    assert torch.equal(cached[0].isnan(), cached[2].isnan())
    for results in (hidden, taps, [x.nan_to_num() for x in cached]):
        assert (comparison := compare(*results)).passed, comparison


@pytest.fixture
def shared_keys(monkeypatch):
    """Three programs share each query's keys, as on a GPU."""
    stock = tiles.attention_tile
    monkeypatch.setattr(tiles, "attention_tile", lambda *shape: stock(*shape)._replace(parts=3))


def test_the_self_tests_pass():
    for op, _, dtype, options, test in selftest.checks(DEVICE):
        if GPU or (options == "-") == (dtype == torch.float16):
            assert all(comparison.passed for comparison in test().values()), (op, dtype, options)


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes(shared_keys, seed):
    draw = random.Random(seed)
    key_heads, rows, capacity = draw.choice([1, 2]), draw.choice([1, 2, 7, 17]), draw.choice([64, 150, 300])
    options = {
        "width": draw.choice([24, 100, 288]),
        "inner": draw.choice([8, 33, 72]),
        "heads": (key_heads * draw.choice([1, 3, 4]), key_heads, draw.choice([8, 24, 64, 96, 256])),
        "loaded": seed % 2 == 1,
        "dtype": draw.choice([torch.bfloat16, torch.float16]),
    }
    lengths = [draw.choice([0, capacity - rows]), draw.randrange(capacity - rows)]
    assert_accurate(*problem(lengths, rows, capacity, **options))


def test_sums_shared_by_several_programs():
    assert_accurate(*problem([3], 2, 8, inner=2200, width=16, loaded=True))


@pytest.mark.parametrize("loaded", [False, True])
def test_a_row_depends_neither_on_how_many_pass_with_it_nor_on_the_capacity(shared_keys, loaded):
    stack, embedded, cached, lengths = problem([62, 191], 4, 320, loaded=loaded)
    together, _, expected = outcome(fused.run, stack, embedded, cached, lengths)
    cached = cached[..., :200, :].contiguous()
    for row in range(4):
        alone, _, cached = outcome(fused.run, stack, embedded[:, row, None], cached, lengths + row)
        assert torch.equal(alone[:, 0], together[:, row])
    assert torch.equal(cached.nan_to_num(), expected[..., :200, :].nan_to_num())


def test_a_sequence_of_nan_spares_its_neighbour():
    stack, embedded, cached, lengths = problem([5, 9], 2, 16)
    expected = outcome(fused.run, stack, embedded, cached, lengths)[0]
    embedded[0] = torch.nan
    hidden = outcome(fused.run, stack, embedded, cached, lengths)[0]
    assert hidden[0].isnan().all() and torch.equal(hidden[1], expected[1])


def test_rows_past_the_capacity_are_written_nowhere():
    stack, embedded, cached, lengths = problem([14, 3], 5, 16)
    after = outcome(fused.run, stack, embedded, cached, lengths)[2]
    assert after[:, :, 0].isfinite().all() and torch.equal(after[:, :, 1, :, :3], cached[:, :, 1, :, :3])


def test_taps_come_in_the_order_given():
    arguments = *problem([2], 2, 8, layers=3), (2, 0, 2)
    runs = (fused.run, None), (reference.run, None), (reference.run, torch.float32)
    assert compare(*(outcome(run, *arguments, dtype)[1] for run, dtype in runs)).passed


def test_a_float16_stream_may_outgrow_float16():
    stack, embedded, cached, lengths = problem([2], 1, 8, torch.float16)
    stack = stack._replace(layers=(stack.layers[0]._replace(gain=1e6),))
    truth = outcome(reference.run, stack, embedded, cached, lengths, (), torch.float32)[0]
    assert compare(outcome(fused.run, stack, embedded, cached, lengths)[0], truth, truth).passed


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "inner", "heads", "lengths", "rows"),
    [
        (576, 1536, (9, 3, 64), [9000], 1),
        (1024, 3072, (16, 8, 128), list(range(100, 132, 2)), 1),
        (1152, 6912, (4, 1, 256), [700, 0, 64], 16),
        (2880, 2880, (32, 32, 96), list(range(130)), 1),
        (4096, 12288, (32, 8, 128), [1024], 16),
    ],
)
def test_real_shapes_repeat_in_a_graph(width, inner, heads, lengths, rows):
    arguments = problem(lengths, rows, max(lengths) + 16, width=width, inner=inner, heads=heads, layers=2)
    assert_accurate(*arguments)
    expected, graph = outcome(fused.run, *arguments)[0], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        hidden = outcome(fused.run, *arguments)[0]
    for _ in range(30):
        hidden.zero_()
        graph.replay()
        assert torch.equal(hidden, expected)


def test_attention_by_itself_follows_its_plan(shared_keys, replaying):
    _, _, cached, lengths = problem([40, 3], 2, 48)
    attention, cache, lengths = Attention(0.25, None, window=30), Cache(*cached[0]), lengths - 2
    queries = torch.randn(2, 2, 2, 16, generator=torch.Generator().manual_seed(0)).to(cached)
    (result,) = replaying.check(lambda: [attend_cached(queries.transpose(1, 2), attention, cache, lengths)])
    stock, truth = (
        reference.mixed(queries.to(dtype), attention, Cache(*cached[0].to(dtype)), lengths)
        for dtype in (cached.dtype, torch.float32)
    )
    assert compare(result.flatten(2), stock, truth).passed and replaying.made
