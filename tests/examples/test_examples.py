"""The examples run as their docstrings say, on a tiny model."""

import re
from pathlib import Path

import pytest
from integrations.launching import run_on_cpu, torchrun
from integrations.tiny_models import save_tiny, tiny

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.cpu_bound


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


def assert_fused(printed, calls):
    assert f"calls with labels: {calls} ({calls} portable, 0 stock)" in printed
    assert "logits built on demand: 0" in printed


def test_lora_trainer(model):
    assert_fused(run_on_cpu(EXAMPLES / "lora_trainer.py", "--model", model, "--steps", 2), 2)


def test_grpo(model):
    pytest.importorskip("trl")
    printed = run_on_cpu(EXAMPLES / "grpo.py", "--model", model, "--steps", 2)
    assert "TRL: taken over" in printed
    assert_fused(printed, 2)


def test_distillation(tmp_path):
    teacher = tiny()
    teacher.get_input_embeddings().weight.data += 10  # now it favours the same tokens everywhere
    teacher.save_pretrained(save_tiny(tmp_path))
    printed = run_on_cpu(EXAMPLES / "distillation.py", "--model", tmp_path)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 10 and 0 < losses[-1] < losses[0] / 2


def test_fsdp2(model):
    assert_fused(torchrun(2, EXAMPLES / "fsdp2.py", "--model", model, "--steps", 2), 2)
