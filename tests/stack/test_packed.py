"""Packed matrices and their products."""

import pytest
import torch
from drawing import normal
from machine import DEVICE

from logitless.decode.stack import linear as linear_module
from logitless.decode.stack.linear import linear
from logitless.decode.stack.packed import PackedMatrix, pack_matrix
from logitless.verify.rule import relative_error


def test_the_stored_layout():
    words = torch.tensor([[0x1A90 + i for i in range(7)] + [-1]], dtype=torch.int16)
    levels = [*range(-8, -1), 7, *[1] * 7, 7, *[2] * 7, 7, *[-7] * 7, 7]
    scale = torch.tensor([[-0.5]], dtype=torch.bfloat16)
    assert PackedMatrix(words, scale, 4).dense().tolist() == [[-0.5 * level for level in levels]]
    assert PackedMatrix(torch.tensor([[3, -128]], dtype=torch.int8), scale, 8).dense().tolist() == [
        [-1.5, 64]
    ]


@pytest.mark.parametrize(("bits", "group", "gain"), [(8, 256, 1.02), (4, 32, 0.9)])
def test_packing_loses_no_more_than_scaling_by_the_largest_weight(bits, group, gain):
    weight = normal(40, 256) * torch.logspace(-8, 4, 40, device=DEVICE)[:, None]
    groups = weight.view(40, -1, group)
    steps = groups.abs().amax(2, keepdim=True) / (2 ** (bits - 1) - 1)
    plain = ((groups / steps).round() * steps).flatten(1)
    errors = [
        ((x - weight).norm(dim=1) / weight.norm(dim=1)).mean()
        for x in (pack_matrix(weight, bits).dense(), plain)
    ]
    assert errors[0] < gain * errors[1]


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_stay_zeros_and_nan_stays_visible(bits):
    weight = torch.zeros(2, 32)
    weight[1, 5] = torch.nan
    zeros, spoilt = pack_matrix(weight, bits).dense()
    assert not zeros.any() and spoilt.isnan().any()


def test_bad_input_is_named():
    good = pack_matrix(torch.ones(2, 64), 4)
    for call, message in [
        (lambda: pack_matrix(torch.ones(2, 48), 4), "multiple of 32"),
        (lambda: pack_matrix(torch.ones(2, 64), 6), "8 or 4 bits"),
        (lambda: PackedMatrix(good.codes, good.scales, 8), "codes must be"),
        (lambda: PackedMatrix(good.codes, good.scales[:, :1], 4), "scales must be"),
        (lambda: linear(torch.ones(1, 32), good), "width 32"),
        (lambda: linear(torch.ones(1, 32), torch.ones(2, 32).half()), "float16"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize(("rows", "outputs", "width"), [(1, 1, 32), (17, 75, 608), (3, 32, 1024)])
@pytest.mark.parametrize("path", ["portable", "triton"])
def test_products(request, monkeypatch, path, bits, rows, outputs, width):
    if path == "triton":
        request.getfixturevalue("gated_kernels")
    else:
        monkeypatch.setenv("LOGITLESS", "0")
    x, weight = normal(rows, width).bfloat16(), normal(outputs, width, seed=1).bfloat16()
    matrix = weight if bits == 16 else pack_matrix(weight, bits)
    rounded = weight if bits == 16 else matrix.dense(torch.bfloat16 if bits == 4 else torch.float32)
    result = linear(x[None], matrix, torch.float32)
    assert result.shape == (1, rows, outputs) and result.dtype == torch.float32
    assert relative_error(result[0], x.double() @ rounded.double().T) < (1e-5 if path == "triton" else 1e-2)


def test_a_broken_product_does_not_serve(gated_kernels, monkeypatch):
    stock = linear_module._by_kernel
    monkeypatch.setattr(linear_module, "_by_kernel", lambda *arguments: stock(*arguments) * 1.1)
    x, weight = normal(2, 88).bfloat16(), normal(9, 88).bfloat16()
    with pytest.warns(UserWarning, match="product Triton path is off"):
        assert relative_error(linear(x, weight), x.double() @ weight.double().T) < 0.01
