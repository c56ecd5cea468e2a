"""Arguments that `linear_cross_entropy` refuses, each with an error that names it."""

import math

import pytest
import torch
from judging import method_of, on_engines, trainable
from machine import DEVICE, GPU, run_python
from problems import VOCAB, peaked

from logitless import linear_cross_entropy

HIDDEN, WEIGHT, LABELS = torch.ones(4, 8), torch.ones(10, 8), torch.zeros(4, dtype=torch.long)

REFUSED = [
    ("hidden", HIDDEN.tolist(), TypeError),
    ("hidden", HIDDEN[:, :7], ValueError),
    ("hidden", HIDDEN[0, 0], ValueError),
    ("hidden", HIDDEN.double(), TypeError),
    ("weight", None, TypeError),
    ("weight", WEIGHT.flatten(), ValueError),
    ("weight", WEIGHT[:0], ValueError),
    ("weight", WEIGHT.bfloat16(), TypeError),
    ("weight", WEIGHT.to("meta"), ValueError),
    ("labels", LABELS.tolist(), TypeError),
    ("labels", LABELS.float(), TypeError),
    ("labels", LABELS.bool(), TypeError),
    ("labels", LABELS[:3], ValueError),
    ("labels", LABELS.to("meta"), ValueError),
    ("bias", torch.ones(9), ValueError),
    ("bias", torch.ones(10, dtype=torch.long), TypeError),
    ("bias", torch.ones(10, device="meta"), ValueError),
    ("class_weight", torch.ones(9), ValueError),
    ("class_weight", torch.ones(10, device="meta"), ValueError),
    ("class_weight", torch.ones(10, requires_grad=True), ValueError),
    *[("logit_scale", value, ValueError) for value in (math.inf, math.nan)],
    *[("softcap", value, ValueError) for value in (0, -1.0, math.inf, math.nan)],
    *[("label_smoothing", value, ValueError) for value in (-0.1, 1.1, math.nan)],
    *[("z_loss", value, ValueError) for value in (-1.0, math.inf, math.nan)],
    *[("workspace_mib", value, ValueError) for value in (0, -1, math.inf, math.nan)],
    ("shift", -1, ValueError),
    ("reduction", "batchmean", ValueError),
    ("method", "fast", ValueError),
    ("method", "screened", ValueError),  # for float32
]


@pytest.mark.parametrize(("name", "value", "error"), REFUSED)
def test_a_bad_argument_is_named(name, value, error):
    with pytest.raises(error, match=f"^{name}"):
        linear_cross_entropy(**{"hidden": HIDDEN, "weight": WEIGHT, "labels": LABELS, name: value})


@pytest.mark.parametrize("shard", [WEIGHT.flatten()[:40], torch.empty(0)], ids=["FSDP", "ZeRO-3"])
def test_a_flattened_shard_is_refused_by_name(shard):
    with pytest.raises(ValueError, match="FSDP or ZeRO-3"):
        linear_cross_entropy(HIDDEN, shard, LABELS)


def test_a_second_derivative_is_refused():
    hidden = HIDDEN.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(linear_cross_entropy(hidden, WEIGHT, LABELS), hidden, create_graph=True)


@pytest.mark.parametrize("label", [VOCAB, -1, 2**32 + 5])
def test_a_label_outside_the_vocabulary_is_an_error(engine, label):
    problem = trainable(peaked(20))
    problem["labels"][11] = label
    if engine != "screened" and GPU:
        pytest.skip("a small dense call asserts on the device, which is tested in a process of its own")
    with pytest.raises(ValueError, match=f"label {label} is outside the vocabulary"):
        linear_cross_entropy(**problem, **method_of(engine))


@pytest.mark.gpu
@on_engines("portable", "dense")
def test_a_label_outside_the_vocabulary_stops_the_device(engine):
    program = (
        "import logitless, problems\n"
        "problem = problems.peaked()\n"
        "print('sound', logitless.linear_cross_entropy(**problem).item(), flush=True)\n"
        "problem['labels'][11] = problems.VOCAB\n"
        "print('unsound', logitless.linear_cross_entropy(**problem).item())"
    )
    done = run_python("-c", program, check=False)
    assert done.returncode != 0 and "sound" in done.stdout and "unsound" not in done.stdout
    assert "device-side assert" in done.stderr or "outside the vocabulary" in done.stderr


@pytest.mark.gpu
def test_labels_left_on_the_cpu_are_named():
    with pytest.raises(ValueError, match="labels is on cpu"):
        linear_cross_entropy(HIDDEN.to(DEVICE), WEIGHT.to(DEVICE), LABELS)
