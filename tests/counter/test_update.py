"""The automaton, on both paths."""

import math
from unittest import mock

import pytest
import torch
from judging import assert_same_bits, poisoned_buffers
from machine import DEVICE
from problems import normal

from logitless.counter import codes, reference, selftest
from logitless.counter.paths import expand, update
from logitless.counter.reference import Rule

RULE = Rule(lr=0.04, scale_lr=0.01, beta=0.9, eps=1e-3)


def arbitrary(*shape, ticks=11, seed=0):
    return selftest.arbitrary_state(shape, ticks, torch.Generator().manual_seed(seed)).copy_to(DEVICE)


def updated(state, gradient, rule=RULE, **options):
    state, faults = state.copy_to(DEVICE), torch.zeros((), dtype=torch.int32, device=DEVICE)
    update(state, gradient, rule, faults=faults, **options)
    return state, faults.item()


def positions(state):
    value, counter = codes.decode(codes.unpack(state.codes, state.width), state.ticks)
    return (value * state.ticks + counter).double()


def row_by_hand(row, scale, moment, steps, gradient, draws, ticks, rule):
    """One row's next codes, scale and moment, in Python's own numbers."""
    levels, width = 2 * ticks - 1, len(row)
    pairs = [(code // levels - 1, code % levels - ticks + 1) for code in row]
    moment = rule.beta * moment + (1 - rule.beta) * sum(g * g for g in gradient) / width
    filled = 1 - rule.beta ** (steps + 1) if rule.bias_correction else 1
    along = sum(g * value for g, (value, _) in zip(gradient, pairs, strict=True))
    new_scale, result = min(max(scale - rule.scale_lr * along / width**0.5, 1e-5), 10), []
    for (value, counter), g, draw in zip(pairs, gradient, draws, strict=True):
        exact = (counter * scale - rule.lr * ticks * g / max((moment / filled) ** 0.5, rule.eps)) / new_scale
        whole = math.floor(exact) + (draw < exact % 1)
        carry = int(whole / ticks)
        value, counter = value + carry, whole - carry * ticks
        if abs(value) > 1:
            value, counter = math.copysign(1, value), math.copysign(ticks - 1, whole)
        result.append(int((value + 1) * levels + counter + ticks - 1))
    return result, new_scale, moment


def test_packing():
    four = torch.tensor([[1, 2, 3, 4], [31, 41, 62, 0]])
    assert codes.pack(four, 11)[:, :3].tolist() == [[129, 48, 16], [95, 234, 3]]
    for width in (1, 15, 16, 17, 50):
        code = torch.randint(63, (3, width), generator=torch.Generator().manual_seed(width))
        assert codes.unpack(codes.pack(code, 11), width).tolist() == code.tolist()
    assert codes.row_bytes(1536) == 0.75 * 1536


def test_the_worked_example():
    state = codes.blank((2, 4), 11, 0, "cpu")._replace(
        codes=codes.pack(torch.tensor([[31, 41, 62, 0], [52, 10, 21, 45]]), 11),
        scale=torch.tensor([0.25, 0.5]),
        moment=torch.tensor([0, 0.04]),
    )
    gradient = torch.tensor([[0.1, -0.2, -0.3, 0.4], [0.5, -0.25, 0.125, 0]])
    draws = torch.tensor([[9150950, 8478512, 6925756, 5206859], [606556, 5109876, 7446128, 15870890]]) / 2**24
    new = reference.step(state, gradient, RULE, draws)
    assert codes.unpack(new.codes, 4).tolist() == [[29, 55, 62, 0], [50, 11, 10, 45]]
    assert new.scale.tolist() == pytest.approx([0.2535, 0.49625])
    assert new.moment.tolist() == pytest.approx([0.0075, 0.0442031], rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "ticks", "dtype", "rule"),
    [
        ((3, 5, 1536), 11, torch.bfloat16, RULE._replace(lr=0.003)),
        ((2, 41, 37), 11, torch.float32, RULE._replace(lr=0.3)),  # carries of two, and saturation
        ((21, 202), 8, torch.float16, RULE._replace(eps=5.0)),
        ((50, 48), 11, torch.float32, RULE._replace(lr=0.1, beta=0.997, bias_correction=True)),
        ((1, 2**15 + 3), 11, torch.float32, RULE),  # too wide for the kernel
        ((1, 1), 2, torch.float32, RULE),
        ((40, 64), 1, torch.bfloat16, RULE._replace(scale_lr=30.0)),  # scales reach both limits
    ],
)
def test_every_row_follows_the_rule(path, shape, ticks, dtype, rule):
    old, gradient = arbitrary(*shape, ticks=ticks), normal(*shape, dtype=dtype)
    new, faults = updated(old, gradient, rule)
    matrices = codes.unpack(old.codes, old.width), gradient, reference.draws_for(old)
    code, gradients, draws = (x.flatten(0, -2).tolist() for x in matrices)
    rows = zip(
        code,
        old.scale.flatten().tolist(),
        old.moment.flatten().tolist(),
        old.steps.flatten().tolist(),
        gradients,
        draws,
        strict=True,
    )
    code, scale, moment = map(
        torch.tensor, zip(*(row_by_hand(*row, ticks, rule) for row in rows), strict=True)
    )
    assert selftest.compare_codes(
        new, old._replace(codes=codes.pack(code.view(shape), ticks).to(DEVICE))
    ).passed
    torch.testing.assert_close(new.scale.cpu().flatten(), scale.float(), rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(new.moment.cpu().flatten(), moment)
    assert faults == 0 and torch.equal(new.steps, old.steps + 1) and codes.flaw(new) is None
    assert_same_bits(new.tensors(), updated(old, gradient, rule)[0].tensors())


@pytest.mark.parametrize("move", [0.02, -0.5, 1.75])
def test_rounding_is_unbiased_and_independent(path, move):
    state = arbitrary(24, 1024)
    state.codes.copy_(codes.pack(torch.full(state.shape, 31), 11))
    state.scale.fill_(1)
    gradient, rule = torch.full(state.shape, -move, device=DEVICE), Rule(100 / 11, 0, 0.9, 100)
    once, _ = updated(state, gradient, rule)
    other_layer, _ = updated(state._replace(stream=state.stream + 1), gradient, rule)
    next_step, _ = updated(state._replace(steps=state.steps + 1), gradient, rule)
    errors = [
        (positions(x) - move) / (move % 1 * (1 - move % 1)) ** 0.5 for x in (once, other_layer, next_step)
    ]
    neighbours = [errors[0].roll(1, 0), *(errors[0].roll(shift, 1) for shift in (1, 2, 3, 4))]
    for sample in [*errors, *(errors[0] * other for other in [*errors[1:], *neighbours])]:
        assert abs(sample.mean()) < 4.5 / sample.numel() ** 0.5


def test_idle_experts_and_bad_rows_stay_as_they_were(path):
    old, gradient = arbitrary(3, 6, 40), normal(3, 6, 40)
    gradient[1] = 0
    gradient[0, 0, 39], gradient[0, 5, 0], gradient[2, 2, 7] = torch.nan, -torch.inf, 1e30
    new, faults = updated(old, gradient)
    still = torch.tensor([[1, 0, 0, 0, 0, 1], [1] * 6, [0, 0, 1, 0, 0, 0]], device=DEVICE).bool()
    assert faults == 3 and codes.flaw(new) is None
    for name in ("codes", "scale", "moment", "steps"):
        same = getattr(new, name) == getattr(old, name)
        assert torch.equal(same.all(-1) if name == "codes" else same, still), name


def test_a_skipped_update_changes_nothing(path):
    old = arbitrary(5, 32)
    assert_same_bits(
        updated(old, normal(5, 32), skip=torch.ones((), device=DEVICE))[0].tensors(), old.tensors()
    )


def test_a_weight_without_gradient_never_moves(path):
    old, gradient = arbitrary(8, 1024), torch.zeros(8, 1024, device=DEVICE)
    gradient[:, 0] = 1
    assert torch.equal(updated(old, gradient, RULE._replace(scale_lr=0))[0].codes[:, 1:], old.codes[:, 1:])


def test_strided_gradients_and_a_tensor_rate(path):
    old, gradient = arbitrary(2, 9, 32), normal(32, 9, 3, dtype=torch.bfloat16).permute(2, 1, 0)[1:]
    strided, _ = updated(old, gradient, RULE._replace(lr=torch.tensor(RULE.lr, device=DEVICE)))
    assert selftest.compare_codes(strided, updated(old, gradient.contiguous())[0]).passed


def test_a_gradient_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"the gradient is \[5, 31\]"):
        updated(arbitrary(5, 32), normal(5, 31))


@pytest.mark.parametrize(("shape", "ticks"), [((2, 5, 1040), 11), ((7, 9), 3), ((1, 1), 11)])
def test_expanding(path, shape, ticks):
    state = arbitrary(*shape, ticks=ticks)
    value = codes.unpack(state.codes, state.width).int() // (2 * ticks - 1) - 1
    with poisoned_buffers():
        dense = expand(state.codes, state.scale, state.width, ticks, torch.bfloat16)
    assert torch.equal(dense, (value * state.scale[..., None]).bfloat16())


@pytest.mark.gpu
def test_a_stack_past_two_billion_weights(gated_kernels):
    shape = (342, 4096, 1536)
    assert math.prod(shape) > 2**31
    state, last = codes.blank(shape, 11, 12345, DEVICE), arbitrary(*shape[1:])
    for name in ("codes", "scale", "moment", "steps"):
        getattr(state, name).copy_(getattr(last, name))
    gradient = torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE)
    gradient[-1] = normal(*shape[1:])
    update(state, gradient, RULE, faults=torch.zeros((), dtype=torch.int32, device=DEVICE))
    truth = reference.step(last, gradient[-1], RULE, reference.draws_for(last, 341 * 4096))
    assert selftest.compare_codes(last._replace(codes=state.codes[-1]), truth).passed
    del gradient
    assert all(torch.equal(idle, last.codes) for idle in state.codes[:-1])
    dense = expand(state.codes, state.scale, 1536, 11, torch.bfloat16)
    assert torch.equal(dense[-1], expand(state.codes[-1], state.scale[-1], 1536, 11, torch.bfloat16))


def test_the_self_tests_pass(gated_kernels):
    checks = [
        check for check in selftest.checks(DEVICE) if check[2] != torch.float16 or DEVICE.type == "cuda"
    ]
    assert checks and all(result.passed for *_, test in checks for result in test().values())


@pytest.mark.parametrize("fault", [{"lr": 0.0}, {"lr": 0.0105}, {"scale_lr": 0.0}, {"beta": 0.91}])
def test_a_faulty_kernel_fails_its_self_test(gated_kernels, fault):
    def faulty(state, gradient, rule, *others):
        reference.update(state, gradient, rule._replace(**fault), *others)

    with mock.patch("logitless.counter.update_kernel.update", faulty):
        results = selftest.self_test("counter update", selftest.Variant(DEVICE, torch.float32, 64))
    assert not all(result.passed for result in results.values())
