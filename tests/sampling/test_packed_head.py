"""A packed head's token is the full head's."""

import pytest
import torch
from drawing import defined, each_filter, mixed, normal, options_for, path  # noqa: F401
from judging import poisoned_buffers
from machine import DEVICE

from logitless import PackedHead, sample
from logitless.sampling import bits as widths
from logitless.sampling import layout, reference, selftest
from logitless.sampling.options import SOME_MASSES
from logitless.sampling.penalties import Penalties

both_paths = pytest.mark.usefixtures("path")
BF16 = torch.bfloat16


def peaked(rows, dim, vocab, dtype=BF16):
    hidden, weight = normal(rows, dim) + normal(dim, seed=1), normal(vocab, dim, seed=2) + normal(dim, seed=3)
    return hidden.to(dtype), (weight * (2 / dim**0.5)).to(dtype)


def assert_full_heads_tokens(head, hidden, penalties=None, **options):
    ours = head.sample(hidden, **penalties or {}, **options, seed=0)
    logits = head.logits(hidden, **penalties or {})
    truth = defined(logits, **options)
    assert ours.ok.all() and torch.equal(ours.tokens, truth.tokens) and torch.equal(ours.argmax, truth.argmax)
    return logits


def work_done(head, hidden, **options):
    """The entries rescored, and whether the whole head ran."""
    from logitless.sampling.packed import engine

    counters = torch.zeros(4, dtype=torch.int32, device=DEVICE)
    own, vocab = options_for(hidden, **options), head.head.vocab
    engine.draw_screened(own, head.head, head.codes, hidden, Penalties(), SOME_MASSES, vocab - 1, counters)
    return counters[:2].tolist()


@both_paths
@pytest.mark.parametrize(
    ("rows", "dim", "vocab", "bits", "dtype"),
    [
        (6, 300, 2100, 6, BF16),
        (13, 67, 507, 8, torch.float16),
        (35, 32, 300, 6, BF16),
        (66, 16, 130, 6, BF16),
    ],
)
def test_tokens_and_logits(rows, dim, vocab, bits, dtype):
    hidden, weight = peaked(rows, dim, vocab, dtype)
    head = PackedHead(weight, bits=bits, like=hidden)
    logits = assert_full_heads_tokens(head, hidden, **mixed(rows))
    torch.testing.assert_close(logits.double(), hidden.double() @ weight.double().T, rtol=1e-5, atol=2e-5)


@both_paths
@pytest.mark.parametrize("scale", [0.7, -1.5])
def test_bias_scale_cap_and_penalties(scale):
    (hidden, weight), bias = peaked(6, 64, 1700), normal(1700)
    head = PackedHead(weight, bits=6, bias=bias, logit_scale=scale, softcap=9.0)
    plain = 9 * torch.tanh((hidden.double() @ weight.double().T + bias) * scale / 9)
    seen = plain > plain.quantile(0.9)
    suppress = (
        torch.arange(1700, device=DEVICE) >= 1600 if scale > 0 else plain == plain.amax(1, keepdim=True)
    )
    penalties = {"suppress": suppress, "seen": seen | (normal(6, 1700) > 1), "repetition_penalty": 1.3}
    logits = assert_full_heads_tokens(head, hidden, penalties, **mixed(6))
    expected = plain.where(~penalties["seen"], torch.where(plain < 0, plain * 1.3, plain / 1.3))
    torch.testing.assert_close(
        logits.double(), expected.masked_fill(suppress, -torch.inf), rtol=1e-5, atol=2e-5
    )


@each_filter
def test_the_screen_spares_most_of_the_head_unless_all_mass_is_needed(kernels, filters):
    hidden, weight = peaked(1, 256, 3000)
    rescored, whole = work_done(PackedHead(weight, bits=8), hidden * 2, **filters)
    assert whole if filters.keys() == {"top_p", "temperature"} else not whole and 0 < rescored < 600


def test_a_screen_that_keeps_losing_is_tried_ever_more_rarely(kernels):
    hidden, weight = peaked(1, 64, 300)
    head, screened = PackedHead(weight, bits=8), []
    for _ in range(6):
        screened.append(work_done(head, hidden * 0, temperature=0)[0] > 0)
    assert screened == [True, True, False, False, True, False]
    head.codes.counters[-1] = 63
    for _ in range(2):  # once resting, and once winning again
        assert head.sample(hidden, temperature=0).tokens == (hidden.double() @ weight.double().T).argmax()
    assert not head.codes.counters.any()


@both_paths
def test_more_rows_than_are_held_at_once(monkeypatch):
    monkeypatch.setattr("logitless.sampling.portable._ELEMENTS", 200 * 130)
    monkeypatch.setattr("logitless.sampling.packed.engine._SPAN", 130)
    hidden, weight = peaked(133, 32, 200)
    penalties = {"suppress": normal(133, 200) > 1}
    assert_full_heads_tokens(PackedHead(weight), hidden, penalties, temperature=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 5}, {"temperature": 0.3}, {"min_p": 0.2}])
def test_a_cpus_rounded_product_hides_no_token(options, seed, monkeypatch):
    """The logits lie far from zero, so that rounding them makes many ties."""
    hidden, weight = (x.cpu() for x in peaked(12, 64, 6000))
    hidden[:, 0], weight[:, 0], flags = 8, 4 + seed * 4, normal(12, 6000, seed=seed).cpu() > 1
    loaded = {"bias": normal(6000).cpu(), "logit_scale": -0.8, "softcap": 200.0} if seed % 2 else {}
    penalties = {"suppress": flags[0], "seen": flags, "repetition_penalty": 1.01} if seed > 1 else {}
    head = PackedHead(weight, **loaded)
    truth = defined(head.logits(hidden, **penalties), **options)
    if seed == 0:
        monkeypatch.delattr("logitless.sampling.portable.logits")  # the whole head is not needed
    ours = head.sample(hidden, **penalties, **options, seed=0)
    assert torch.equal(ours.tokens, truth.tokens) and torch.equal(ours.argmax, truth.argmax)


@pytest.mark.parametrize("bits", [6, 8])
def test_hidden_states_aligned_with_the_rounding_errors(kernels, bits):
    """The bound is tight: a rival's coded logit is as far above its true one as it can be, or below."""
    hidden, weight = normal(1, 256, dtype=BF16), normal(1300, 256, seed=1, dtype=BF16, spread=1 / 8)
    head = PackedHead(weight, bits=bits)
    errors = (weight - layout.restored(head.codes)[:1300]) * head.codes.frame[1] ** 2
    best = (hidden @ weight.T)[0].topk(4).indices
    push = errors[best] / errors[best].norm(dim=1, keepdim=True)
    # Each row favours one entry by a hair, through a direction that the codes cannot see.
    rows = torch.cat([push, -push]) * 40
    basis = torch.linalg.pinv(weight[best].float())
    targets = (
        60
        + 0.2
        * torch.eye(4, device=DEVICE).repeat(2, 1)
        * torch.tensor([1] * 4 + [-1] * 4, device=DEVICE)[:, None]
    )
    rows = (rows + (targets - rows @ weight[best].float().T) @ basis.T).to(BF16)
    assert ((rows.float() @ layout.restored(head.codes).T).argmax(1) != head.logits(rows).argmax(1)).any()
    for options in ({"temperature": 0}, {"top_k": 2}, {"temperature": 0.1}):
        assert_full_heads_tokens(head, rows, **options)
    assert bits == 8 or work_done(head, rows, temperature=0)[1] == 1


@pytest.mark.parametrize("kind", ["equal rows", "one rounding apart", "outliers", "tiny", "zero hidden"])
def test_heads_that_leave_the_bound_no_room(kernels, kind):
    hidden, weight = peaked(6, 96, 600)
    if kind == "equal rows":
        weight = weight[torch.arange(600) % 3]
    elif kind == "one rounding apart":
        weight = (weight[:1].view(torch.int16) + (normal(600, 96) > 2)).to(torch.int16).view(BF16)
    elif kind == "outliers":
        weight[::7, 5] *= 3000
        hidden[:, 5] *= 1e-4
        hidden[:, 9] *= 500
    elif kind == "tiny":
        hidden, weight = hidden * 1e24, weight * 1e-24
    else:
        hidden *= 0
    with poisoned_buffers():
        assert_full_heads_tokens(PackedHead(weight, bits=6), hidden, **mixed(6))


@both_paths
def test_what_is_not_finite_is_flagged():
    hidden, weight = peaked(3, 64, 300)
    head = PackedHead(weight, bits=6, softcap=30.0)
    good = head.sample(hidden, seed=0)
    hidden[1, 3] = torch.nan
    ours = head.sample(hidden, seed=0)
    assert ours.ok.tolist() == [True, False, True] and torch.equal(ours.tokens[::2], good.tokens[::2])
    assert 0 <= ours.tokens[1] < 300
    assert not head.sample(hidden[:1], suppress=torch.ones(300, dtype=torch.bool, device=DEVICE)).ok.any()
    weight[200, 0] = torch.nan
    assert not head.sample(hidden[:1], temperature=0).ok.any()


@both_paths
def test_changed_weights_are_used():
    hidden, weight = peaked(1, 64, 300)
    head = PackedHead(weight, bits=6)
    weight[17] = hidden[0]
    assert head.sample(hidden, temperature=0).tokens == 17
    weight.data[40] = hidden[0] * 2
    head.repack()
    assert head.sample(hidden, temperature=0).tokens == 40


@both_paths
def test_statistics_layouts_and_empty_batches():
    hidden, weight = peaked(6, 40, 300)
    head, hidden = PackedHead(weight.T.contiguous().T, bits=8), hidden.view(3, 2, 40).transpose(0, 1)
    ours, truth = head.sample(hidden, seed=1, stats=True), sample(head.logits(hidden), seed=1, stats=True)
    assert ours.tokens.shape == (2, 3) and all(map(torch.equal, ours, truth))
    assert head.sample(hidden[:0]).tokens.shape == (0, 3)


@both_paths
def test_compiled_equals_eager():
    hidden, weight = peaked(2, 32, 200)
    head = PackedHead(weight, bits=6)

    def draw(rows):
        return head.sample(rows, top_k=5, seed=4).tokens, head.logits(rows)

    assert all(
        map(torch.equal, torch.compile(draw, fullgraph=True, backend="aot_eager")(hidden), draw(hidden))
    )


def test_the_default_width_and_its_memory(kernels, monkeypatch):
    weight = peaked(64, 512, 4096)[1]
    assert PackedHead(weight).bits == 16 and PackedHead.extra_bytes(weight) == 0
    assert PackedHead(weight.float(), bits=6).bits == 16
    monkeypatch.setattr(widths, "_LEAST_WORTH_PACKING", 0)
    monkeypatch.setattr(PackedHead, "repack", lambda *_: None)
    head = PackedHead(weight)
    assert head.bits == 6 and PackedHead(weight, rows=64).bits == 8
    assert sum(x.nbytes for x in head.codes[:-1]) == PackedHead.extra_bytes(weight) < 0.41 * weight.nbytes
    assert PackedHead(weight, like=normal(64, 512), rows=64).bits == 16

    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(layout, "allocate", full)
    assert PackedHead(weight).bits == 16


def test_bad_arguments_are_named():
    hidden, weight = peaked(2, 32, 200)
    head = PackedHead(weight)
    for call, message in [
        (lambda: PackedHead(weight, bits=4), "bits must be 6, 8, 16 or None"),
        (lambda: head.sample(hidden[:, 1:]), r"hidden must be \[..., 32\]"),
        (lambda: head.sample(hidden.float()), "hidden is torch.float32 but the head is"),
        (lambda: head.sample(hidden, repetition_penalty=2), "needs `seen`"),
        (lambda: head.sample(hidden, suppress=weight[0] > 0), r"suppress must be a bool mask of \(200,\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_the_self_test_rejects_a_broken_screen(kernels, monkeypatch):
    from logitless.sampling.packed import codes

    def blind(weight, packed):
        code_head(weight, packed)
        packed.codes[::2] = 0

    code_head = codes.code_head
    monkeypatch.setattr(codes, "code_head", blind)
    results = selftest._from_hidden("", selftest.Variant(DEVICE, BF16, bits=6))
    assert results["logits"].passed and not results["tokens"].passed


@pytest.mark.gpu
def test_a_head_past_two_to_the_31_weights_in_a_graph(kernels):
    weight = torch.empty(180_000, 12_288, dtype=BF16, device=DEVICE).normal_(std=0.02)
    head, hidden = PackedHead(weight), weight[-3:].clone()
    head.sample(hidden, temperature=0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = head.sample(hidden, temperature=0).tokens
    hidden.copy_(hidden.flip(0))
    graph.replay()
    assert head.bits == 6 and tokens.tolist() == [179_999, 179_998, 179_997]
    tail = reference.logits(head.head.entries(slice(-9, None)), hidden)
    torch.testing.assert_close(head.logits(hidden)[:, -9:].double(), tail, rtol=1e-4, atol=1e-4)
