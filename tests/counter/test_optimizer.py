"""The optimizer in the loops that people write."""

import gc
import weakref
from functools import partial

import pytest
import torch
from counter.models import DIM, Net, loss_of, optimizer_for, snapshot, train
from integrations.launching import torchrun
from judging import assert_same_bits
from machine import DEVICE, TESTS
from problems import normal
from torch.utils.checkpoint import checkpoint

from logitless.counter import CounterLinear, CounterOptimizer, products, reference
from logitless.counter.matrix import matrix_of
from logitless.counter.selftest import compare_codes


def trained(steps=3, **options):
    model = Net()
    return snapshot(train(model, optimizer_for(model, **options), range(steps)))


def assert_one_step_with(model, gradients):
    """The model is a new `Net` after one step with these gradients."""
    start, rule = Net(), reference.Rule(*map(optimizer_for(Net()).defaults.get, reference.Rule._fields))
    for ours, old, gradient in zip(model.parameters(), start.parameters(), gradients, strict=True):
        if matrix := matrix_of(old):
            truth = reference.step(matrix.state, gradient, rule, reference.draws_for(matrix.state))
            assert compare_codes(matrix_of(ours).state, truth).passed
            torch.testing.assert_close(matrix_of(ours).moment, truth.moment, rtol=1e-4, atol=0)
        else:
            old.grad = gradient
            torch.optim.AdamW([old]).step()
            torch.testing.assert_close(ours, old)


def whole_gradients():
    model = Net()
    return torch.autograd.grad(loss_of(model), [*model.parameters()])


def test_a_model_learns():
    model = CounterLinear(DIM, DIM, bias=False, device=DEVICE)
    assert loss_of(model, 999) > 20
    assert loss_of(train(model, optimizer_for(model, scale_lr=0.1), range(200)), 999) < 0.1


def test_accumulation_is_one_step_with_the_sum(path):
    optimizer = optimizer_for(model := Net())
    for tokens in (slice(1), slice(1, 31), slice(31, 32)):
        loss_of(model, tokens=tokens).backward()
    optimizer.step()
    assert_one_step_with(model, whole_gradients())


def test_clipping_and_loss_scaling_see_every_gradient():
    optimizer, scaler = optimizer_for(model := Net()), torch.amp.GradScaler(DEVICE.type)
    scaler.scale(loss_of(model)).backward()
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    gradients = whole_gradients()
    assert norm.item() == pytest.approx(torch.cat([g.flatten() for g in gradients]).norm().item(), rel=1e-5)
    assert norm > 1
    assert_one_step_with(model, [g * 0.5 / norm for g in gradients])


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(in_backward, reentrant):
    model = Net()
    wrapped = lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=reentrant)  # noqa: E731
    train(wrapped, optimizer_for(model, in_backward=in_backward), range(3))
    assert_same_bits(snapshot(model), trained())


def test_updating_in_backward_gives_the_same_bits(path):
    assert_same_bits(trained(2, in_backward=True), trained(2))


def test_updating_in_backward_holds_one_gradient(monkeypatch):
    model, made, stock = (
        torch.nn.Sequential(*(CounterLinear(8, 8) for _ in range(4))),
        [],
        products.weight_gradient,
    )

    def watched(*arguments):
        assert all(earlier() is None for earlier in made)
        gradient = stock(*arguments)
        made.append(weakref.ref(gradient.untyped_storage()))
        return gradient

    monkeypatch.setattr(products, "weight_gradient", watched)
    optimizer = CounterOptimizer(model, in_backward=True)
    model(torch.ones(2, 8)).sum().backward()
    optimizer.step()
    assert len(made) == 4 and all((layer.matrix.steps == 1).any() for layer in model)


@pytest.mark.parametrize("misuse", ["accumulate", "clip", "unscale"])
def test_updating_in_backward_refuses_what_needs_the_gradient(misuse):
    optimizer, scaler = (
        optimizer_for(model := Net(), in_backward=True),
        torch.amp.GradScaler(DEVICE.type, 1.0),
    )
    scaler.scale(loss_of(model)).backward()
    before = snapshot(model)
    with pytest.raises(RuntimeError, match="applied and freed during backward"):
        {
            "accumulate": lambda: loss_of(model).backward(),
            "clip": lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0),
            "unscale": lambda: scaler.step(optimizer),
        }[misuse]()
    assert_same_bits(snapshot(model), before)


@pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter's, on lanes that are not stored
@pytest.mark.parametrize("where", ["experts.down.handle", "router.bias"])
def test_a_non_finite_gradient_skips_the_whole_step(path, where):
    optimizer = optimizer_for(model := Net())
    train(model, optimizer, [0])
    loss_of(model).backward()
    model.get_parameter(where).grad.view(-1)[-1] = torch.nan
    with pytest.warns(RuntimeWarning, match="not finite, so its step was skipped"):
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.nonfinite_steps == 1  # this waits, so the next step is sure to know
        train(model, optimizer, [1])
    assert optimizer.nonfinite_steps == 1
    assert_same_bits(snapshot(model), trained(2))


def test_a_non_finite_gradient_in_backward_never_reaches_the_state():
    optimizer = optimizer_for(model := Net(), in_backward=True)
    with pytest.warns(RuntimeWarning, match="not finite"):
        (loss_of(model) * torch.inf).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.nonfinite_steps == 1
        train(model, optimizer, range(2))
    assert optimizer.nonfinite_steps == 1
    assert_same_bits(snapshot(model), trained(2))


def test_an_idle_expert_is_untouched(path):
    optimizer = optimizer_for(model := Net())
    before = snapshot(train(model, optimizer, [0]).experts)
    train(partial(model, choices=torch.tensor([[0, 2]] * 32, device=DEVICE)), optimizer, [1])
    for name, tensor in snapshot(model.experts).items():
        if tensor.ndim > 1:
            assert (tensor != before[name]).flatten(1).any(1).tolist() == [True, False, True, False], name


def test_a_scheduler_and_groups_set_both_rates():
    model = Net()
    groups = [
        {"params": model.first.parameters(), "lr": 0.0},
        {"params": [*model.experts.parameters(), *model.router.parameters()]},
    ]
    optimizer = optimizer_for(groups, dense_lr=0.5, scale_lr=0.0)
    assert [(g["counter"], g["lr"]) for g in optimizer.param_groups] == [(1, 0), (0, 0), (1, 0.02), (0, 0.5)]
    scheduler, before = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step), snapshot(model)
    for moved in ([], ["router.weight", "experts.up.codes"]):
        after = snapshot(train(model, optimizer, [0], scheduler))
        names = ("first.bias", "first.matrix.codes", "router.weight", "experts.up.codes")
        assert [name for name in names if not torch.equal(before[name], after[name])] == moved


def test_the_default_rate_follows_the_width():
    layers = CounterLinear(16, 2), CounterLinear(576, 2)
    rates = [CounterOptimizer(layer.named_parameters()).param_groups[0]["lr"] for layer in layers]
    assert rates == pytest.approx([0.01, 0.0025])


def test_training_without_an_owner_is_an_error():
    model = Net()
    torch.optim.AdamW(model.parameters())
    CounterOptimizer(model)
    gc.collect()
    with pytest.raises(RuntimeError, match="no CounterOptimizer owns them"):
        loss_of(model).backward()
    model.experts.requires_grad_(False)
    before = snapshot(model.experts)
    train(model, CounterOptimizer(model.first), [0])
    assert_same_bits(snapshot(model.experts), before)


def test_stepping_another_optimizer_instead_is_an_error():
    owner = optimizer_for(model := Net())
    with pytest.raises(RuntimeError, match="AdamW holds counter weights"):
        train(model, torch.optim.AdamW(model.parameters(), fused=True), [0])
    assert_same_bits(snapshot(model), snapshot(Net()))
    torch.optim.SGD(model.router.parameters()).step()
    owner.step()


def test_a_step_between_forward_and_backward_is_an_error():
    optimizer = optimizer_for(layer := CounterLinear(DIM, DIM, device=DEVICE))
    late = layer(normal(2, DIM)).sum()
    train(layer, optimizer, [0])
    with pytest.raises(RuntimeError, match="changed between"):
        late.backward()


@pytest.mark.parametrize("option", [{"lr": -1}, {"lr": torch.nan}, {"beta": 1}, {"eps": 0}, {"scale_lr": -1}])
def test_bad_options_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        CounterOptimizer(Net(), **option)


@pytest.mark.gpu
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_step_needs_no_host_sync_and_can_be_captured(gated_kernels, in_backward):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("PyTorch's grouped product reads its offsets on the host here")
    x, outcomes = normal(32, DIM, dtype=torch.bfloat16), []
    for captured in (False, True):
        optimizer = optimizer_for(model := Net().bfloat16(), in_backward=in_backward, capturable=captured)

        def step(model=model, optimizer=optimizer):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            step()
            if captured:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                    step()
            for _ in range(3):
                graph.replay() if captured else step()
            outcomes.append(snapshot(model))
        torch.cuda.synchronize()
    assert_same_bits(*outcomes)


@pytest.mark.cpu_bound
def test_data_parallel_replicas_stay_identical():
    assert torchrun(2, TESTS / "counter" / "ranks.py").count("agreed") == 2
