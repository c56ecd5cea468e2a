"""The `LOGITLESS` variable, and an import that has no side effects."""

import pytest
from machine import run_python
from problems import peaked

from logitless import linear_cross_entropy
from logitless.loss.record import record_engines


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((value, "portable") for value in ("0", "false", "no", "off", "none", "OFF", " False ", "\tNone\n")),
        *((value, "dense") for value in ("", "  ", "1", "on")),
    ],
)
def test_spellings(monkeypatch, value, expected):
    monkeypatch.setenv("LOGITLESS", value)
    with record_engines() as engines:
        linear_cross_entropy(**peaked(4), method="screened" if expected == "portable" else "auto")
    assert engines == [expected]


def test_importing_and_a_cpu_loss_touch_neither_cuda_triton_nor_transformers():
    program = (
        "import os, sys, torch\n"
        "def settings():\n"
        "    return dict(os.environ), torch.get_float32_matmul_precision(), torch.get_rng_state().tolist()\n"
        "before, known = settings(), set(sys.modules)\n"
        "import logitless\n"
        "hidden = torch.ones(2, 4, requires_grad=True)\n"
        "logitless.linear_cross_entropy(hidden, torch.ones(3, 4), torch.tensor([0, 1])).backward()\n"
        "print(settings() == before, torch.cuda.is_initialized())\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - known})"
    )
    state, imported = run_python("-c", program).stdout.splitlines()
    assert state == "True False"
    assert not {"triton", "transformers", "peft", "trl"} & set(imported.split())
