"""The layers' outputs and gradients, against dense PyTorch."""

import copy
import pickle

import pytest
import torch
from counter.models import DIM, Net, loss_of, optimizer_for, snapshot, train
from judging import assert_passes, assert_same_bits, poisoned_buffers
from machine import DEVICE
from problems import normal
from torch.nn import functional

from logitless.counter import CounterExperts, CounterLinear


def token_by_token(x, weights, up, down, up_bias=None, down_bias=None, *, choices, curve, gated):
    before = torch.einsum("tkhd,td->tkh", up[choices], x) + (0 if up_bias is None else up_bias[choices])
    width = down.shape[-1]
    after = curve(before[..., :width]) * (before[..., width:] if gated else 1)
    each = torch.einsum("tkdh,tkh->tkd", down[choices], after) + (
        0 if down_bias is None else down_bias[choices]
    )
    return (each * weights[..., None]).sum(1)


def with_gradients(function, inputs, upstream):
    output = function(*inputs)
    return [output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]


def assert_as_good_as_stock(ours, function, inputs, upstream):
    dtype = upstream.dtype
    stock, truth = (
        with_gradients(function, [x.detach().to(kind).requires_grad_() for x in inputs], upstream)
        for kind in (dtype, torch.float64)
    )
    for index, results in enumerate(zip(ours, stock, truth, strict=True)):
        assert_passes(index, *results, limit=1e-5 if dtype == torch.float32 else None)


@pytest.mark.parametrize(
    ("dim", "hidden", "gated", "activation", "bias", "dtype"),
    [
        (32, 48, True, "silu", False, torch.bfloat16),
        (32, 48, False, "gelu", True, torch.float32),
        (13, 7, True, "gelu", False, torch.float32),
        (32, 48, False, torch.tanh, False, torch.float16),
    ],
)
def test_experts(path, dim, hidden, gated, activation, bias, dtype):
    torch.manual_seed(0)
    layer = CounterExperts(5, dim, hidden, gated=gated, activation=activation, bias=bias).to(DEVICE, dtype)
    biases = [torch.nn.init.normal_(x) for x in (layer.up_bias, layer.down_bias) if bias]
    x, weights = (
        t.requires_grad_() for t in (normal(dim, 19, dtype=dtype).T, normal(19, 2, seed=1, dtype=dtype))
    )
    choices = torch.tensor([0, 2, 3], device=DEVICE)[
        normal(19, 3, seed=2).topk(2).indices
    ]  # 1 and 4 are idle
    upstream, inputs = (
        normal(dim, 19, seed=3, dtype=dtype).T,
        [x, weights, layer.up.handle, layer.down.handle, *biases],
    )
    with poisoned_buffers():
        ours = with_gradients(lambda *_: layer(x, choices, weights), inputs, upstream)
    curve = activation if callable(activation) else getattr(functional, activation)
    inputs[2:4] = layer.up.dense(), layer.down.dense()
    assert_as_good_as_stock(
        ours, lambda *xs: token_by_token(*xs, choices=choices, curve=curve, gated=gated), inputs, upstream
    )
    assert not ours[3][[1, 4]].any() and not ours[4][[1, 4]].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear(path, dtype):
    layer, x = (
        CounterLinear(37, 10, device=DEVICE, dtype=dtype),
        normal(2, 3, 37, dtype=dtype).requires_grad_(),
    )
    upstream, bias = normal(2, 3, 10, seed=1, dtype=dtype), torch.nn.init.normal_(layer.bias)
    for forward in (layer, lambda x: functional.linear(x, layer.weight, bias)):
        ours = with_gradients(
            lambda x, *_, forward=forward: forward(x), [x, layer.matrix.handle, bias], upstream
        )
        assert_as_good_as_stock(ours, functional.linear, [x, layer.weight, bias], upstream)


def test_new_weights_are_ternary_with_the_given_gain():
    weight = CounterLinear(400, 50, gain=2).weight.detach()
    assert len(weight.unique()) == 3 and weight.var().item() == pytest.approx(4 / 400, rel=0.03)


def test_no_tokens(path):
    model = Net()
    optimizer, before = optimizer_for(model), snapshot(model.experts)
    model(torch.zeros(0, DIM, device=DEVICE)).sum().backward()
    optimizer.step()
    assert_same_bits(snapshot(model.experts), before)


def test_nothing_dense_is_kept():
    layer, kept = CounterExperts(8, 256, 256), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        layer(torch.ones(3, 256), torch.tensor([[0, 1]] * 3), torch.ones(3, 2))
    held = sum(x.untyped_storage().nbytes() for x in [*layer.parameters(), *layer.buffers()])
    assert sum(kept) < 4000 and held / sum(p.numel() for p in layer.parameters()) < 0.81


def test_autocast_gives_float32_gradients_near_the_true_ones():
    model, choices = Net(), torch.tensor([[0, 3]] * 32, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        mixed = model(normal(32, DIM), choices)
    gradients = [
        torch.autograd.grad(y.sum(), model.experts.up.handle)[0]
        for y in (mixed, model(normal(32, DIM), choices))
    ]
    assert mixed.dtype == torch.bfloat16 and gradients[0].dtype == torch.float32
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[1].norm()


def test_compiled_and_inference_mode_agree_with_eager():
    model = Net()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    losses = [loss_of(compiled), loss_of(model)]
    torch.testing.assert_close(
        *([loss, *torch.autograd.grad(loss, [*model.parameters()])] for loss in losses)
    )
    with torch.inference_mode():
        assert loss_of(model) == losses[1]


def test_casts_and_copies_keep_the_state():
    model = Net()
    train(model, optimizer_for(model), range(2))
    before, handle = snapshot(model.experts), model.experts.up.handle
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.bfloat16().float()):
        assert_same_bits(snapshot(twin.experts), before)
        assert twin.experts.up.handle.untyped_storage().nbytes() < 1000
        assert (twin.experts.up.handle is handle) == (twin is model)
        train(twin, optimizer_for(twin), [0])
        assert not torch.equal(twin.experts.up.codes, before["up.codes"])


def test_a_layer_built_on_the_meta_device_can_be_loaded():
    source = CounterLinear(8, 4)
    for assign in (True, False):
        layer = CounterLinear(8, 4, device="meta")
        (layer if assign else layer.to_empty(device="cpu")).load_state_dict(
            source.state_dict(), assign=assign
        )
        assert torch.equal(layer(torch.eye(8)), source(torch.eye(8)))


@pytest.mark.parametrize("ticks", [0, 12, 43, 8.0])
def test_a_range_that_does_not_fit_is_refused(ticks):
    with pytest.raises(ValueError, match="six bits"):
        CounterLinear(4, 4, ticks=ticks)


@pytest.mark.parametrize("stray", [-1, 4, 2**32])
def test_an_expert_that_does_not_exist_is_refused(path, stray):
    # On the CPU, because a GPU's assertion would end the process.
    with pytest.raises(RuntimeError, match="names an expert that does not exist"):
        CounterExperts(4, 8, 8)(torch.ones(2, 8), torch.tensor([[0, 1], [stray, 2]]), torch.ones(2, 2))


def test_bad_arguments_are_named():
    layer, x, choices = CounterExperts(4, 8, 8), torch.ones(3, 8), torch.tensor([[0, 1]] * 3)
    for arguments, message in [
        ((x[:, :7], choices, x[:, :2]), "hidden_states"),
        ((x, choices[:2], x[:2, :2]), "top_k_index"),
        ((x, choices, x[:, :3]), "top_k_weights"),
        ((x, choices.float(), x[:, :2]), "top_k_index"),
        ((x.to("meta"), choices, x[:, :2]), "hidden_states is on meta"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            layer(*arguments)
