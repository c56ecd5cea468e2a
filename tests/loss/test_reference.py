"""The reference that judges everything else, against PyTorch's own loss and arithmetic done by hand."""

import math

import pytest
import torch
import torch.nn.functional as F
from problems import batched, biased, class_weighted, ignoring, peaked

from logitless.loss import reference

# One token whose logits are log 1, log 2 and log 5, so that its probabilities are eighths.
HIDDEN = torch.ones(1, 1, dtype=torch.float64)
WEIGHT = torch.tensor([[1.0], [2.0], [5.0]], dtype=torch.float64).log()
LABELS = torch.tensor([1])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
def test_cross_entropy_is_pytorchs(reduction, smoothing, weighted):
    problem = ignoring(biased(peaked(20, 8, 30, dtype=torch.float64)))
    classes = class_weighted(problem)["class_weight"].double() if weighted else None
    options = {"reduction": reduction, "label_smoothing": smoothing}
    logits = F.linear(problem["hidden"], problem["weight"], problem["bias"])
    torch.testing.assert_close(
        reference.cross_entropy(**problem, class_weight=classes, **options),
        F.cross_entropy(logits, problem["labels"], classes, **options),
    )


def test_shift_pairs_each_position_with_a_later_label():
    hidden, weight, labels = batched(peaked(20, 8, 30, dtype=torch.float64), 2).values()
    torch.testing.assert_close(
        reference.cross_entropy(hidden, weight, labels, shift=2, reduction="none"),
        F.cross_entropy((hidden[:, :8] @ weight.T).mT, labels[:, 2:], reduction="none"),
    )


def test_cross_entropy_and_its_gradient_by_hand():
    weight = WEIGHT.clone().requires_grad_()
    loss = reference.cross_entropy(HIDDEN, weight, LABELS)
    assert loss.item() == pytest.approx(math.log(4))
    assert torch.autograd.grad(loss, weight)[0].flatten().tolist() == pytest.approx([1 / 8, -6 / 8, 5 / 8])
    with_z = reference.cross_entropy(HIDDEN, WEIGHT, LABELS, z_loss=0.5)
    assert with_z.item() == pytest.approx(math.log(4) + 0.5 * math.log(8) ** 2)


def test_bias_scale_cap_and_temperature_apply_in_that_order():
    options = {"logit_scale": 0.5, "softcap": 2.0, "temperature": 4.0}
    logit = reference.logits(
        HIDDEN, 3 * HIDDEN, bias=5 * HIDDEN[0], low_rank=(HIDDEN, -2 * HIDDEN), **options
    )
    assert logit.item() == pytest.approx(2 * math.tanh((3 + 5 - 2) * 0.5 / 2) / 4)


def test_log_probs_by_hand():
    result = reference.log_probs(HIDDEN, WEIGHT, LABELS, entropy=True)
    entropy = (math.log(8) + 2 * math.log(4) + 5 * math.log(1.6)) / 8
    assert [part.item() for part in result] == pytest.approx([-math.log(4), entropy, math.log(8), 2])


@pytest.mark.parametrize("beta", [0.0, 0.25, 1.0])
def test_divergence_by_hand(beta):
    def kl(first, second):
        return sum(p * math.log(p / q) for p, q in zip(first, second, strict=True))

    student, teacher = [1 / 8, 2 / 8, 5 / 8], [1 / 3] * 3
    mixture = [beta * t + (1 - beta) * s for s, t in zip(student, teacher, strict=True)]
    between = beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
    expected = {0.0: kl(teacher, student), 1.0: kl(student, teacher)}.get(beta, between)
    assert reference.divergence(HIDDEN, WEIGHT, HIDDEN, 0 * WEIGHT, beta=beta).item() == pytest.approx(
        expected
    )
