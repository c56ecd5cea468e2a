"""transformers' Trainer gives the same results with a patched model."""

import pytest
import torch
from integrations.tiny_models import VOCAB, assert_fused, batch, twins
from transformers import Trainer, TrainingArguments
from transformers.loss.loss_utils import ForCausalLMLoss

STEPS, ACCUMULATION, EVAL_BATCHES = 2, 2, 4

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def examples():
    """Rows with different numbers of labels, so that a wrong normalisation shows."""
    tokens = batch(rows=8)["input_ids"]
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(12) < i, -100)}
        for i, row in enumerate(tokens)
    ]


def train_and_evaluate(model, folder, arguments, **options):
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        gradient_accumulation_steps=ACCUMULATION,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        learning_rate=1e-3,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        **arguments,
    )
    trainer = Trainer(model, arguments, train_dataset=examples(), eval_dataset=examples(), **options)
    trainer.train()
    trainer.evaluate()
    names = ("loss", "grad_norm", "eval_loss", "eval_mean_logit")
    return [entry[name] for entry in trainer.state.log_history for name in names if name in entry]


def assert_same_run(folder, arguments, tolerance=1e-4, family="gemma2", **options):
    stock, patched, report = twins(family)
    expected, actual = (train_and_evaluate(model, folder, arguments, **options) for model in (stock, patched))
    assert len(expected) > 2 * STEPS
    assert actual == pytest.approx(expected, rel=tolerance)
    return report


@pytest.mark.parametrize(
    ("arguments", "tolerance"), [({}, 1e-4), ({"bf16": True}, 2e-2), ({"gradient_checkpointing": True}, 1e-4)]
)
def test_training_and_evaluation_build_no_logits(tmp_path, arguments, tolerance):
    assert_fused(assert_same_run(tmp_path, arguments, tolerance), STEPS * ACCUMULATION + EVAL_BATCHES)


@pytest.mark.parametrize(("arguments", "tolerance"), [({}, 1e-4), ({"bf16": True}, 2e-2)])
def test_compute_metrics(tmp_path, arguments, tolerance):
    def compute_metrics(prediction):
        assert prediction.predictions.shape == (8, 12, VOCAB)
        return {"mean_logit": abs(prediction.predictions).mean()}

    report = assert_same_run(tmp_path, arguments, tolerance, compute_metrics=compute_metrics)
    assert report.logits_built == EVAL_BATCHES and not report.fallbacks


def test_compute_loss_func(tmp_path):
    def compute_loss(outputs, labels, num_items_in_batch):
        return ForCausalLMLoss(outputs.logits / 2, labels, VOCAB, num_items_in_batch)

    assert_same_run(tmp_path, {}, 0, compute_loss_func=compute_loss)


def test_label_smoothing(tmp_path):
    assert_same_run(tmp_path, {"label_smoothing_factor": 0.1}, 0)
