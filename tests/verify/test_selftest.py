"""A Triton path serves only after its self-test, and a slower one takes over with one warning otherwise."""

import warnings

import pytest
import torch
from judging import check, outcome
from machine import DEVICE, run_python
from problems import peaked
from verify.faults import FAULTS

from logitless import linear_cross_entropy
from logitless.loss import dense
from logitless.loss.record import record_engines
from logitless.loss.selftest import Variant, self_test
from logitless.verify import selftest

PLAIN = Variant(DEVICE, torch.bfloat16)


@pytest.fixture
def first_use(gated_kernels, monkeypatch):
    """No self-test has run yet, and this test's verdicts are forgotten afterwards."""
    monkeypatch.setattr(selftest, "_obstacles", {})
    monkeypatch.setattr(selftest, "_warned", set())


def corrupt(monkeypatch, module, fault, name="weight", when=lambda *arguments: True):
    """Make an engine return a faulty gradient."""
    sound = module.forward

    def forward(*arguments, **keywords):
        stats, backward = sound(*arguments, **keywords)

        def faulty(*upstream):
            gradients = backward(*upstream)
            if not hasattr(gradients, name):  # the screen declined
                return gradients
            return gradients._replace(**{name: FAULTS[fault](getattr(gradients, name))})

        return stats, faulty if when(*arguments) else backward

    monkeypatch.setattr(module, "forward", forward)


def warnings_of_two_calls(engine, served_by):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check(engine, peaked(60), served_by=served_by)
    return [str(warning.message) for warning in caught if "logitless" in str(warning.message)]


@pytest.mark.parametrize("name", ["hidden", "weight"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_test_finds_a_fault(monkeypatch, fault, name):
    corrupt(monkeypatch, dense, fault, name)
    failed = {key for key, comparison in self_test("portable", PLAIN).items() if not comparison.passed}
    assert failed == {f"{name} gradient", f"recomputed {name} gradient"}


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("engine_name", ["dense", "screened"])
def test_sound_kernels_pass_whatever_mode_the_caller_is_in(engine_name):
    problem, generator = peaked(20), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.bfloat16), record_engines() as engines:
        linear_cross_entropy(**problem, method=engine_name)
    assert engines == [engine_name] and set(selftest._obstacles.values()) == {None}
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.usefixtures("first_use")
def test_faulty_dense_kernels_give_way_to_the_portable_path(monkeypatch):
    monkeypatch.setattr("logitless.loss.dispatch.is_small", lambda *_: False)
    corrupt(monkeypatch, dense, "a wrong scale", when=lambda job, blocks: blocks.NAME == "dense")
    (message,) = warnings_of_two_calls("dense", served_by="portable")
    assert "dense Triton path is off" in message and "weight gradient" in message


@pytest.mark.usefixtures("first_use")
def test_a_faulty_short_way_gives_way_to_the_dense_engine(monkeypatch):
    from logitless.loss import small_kernels

    monkeypatch.setattr("logitless.loss.dispatch.is_small", lambda *_: True)
    sound = small_kernels.hidden_gradient
    monkeypatch.setattr(small_kernels, "hidden_gradient", lambda *arguments: sound(*arguments) * 1.1)
    (message,) = warnings_of_two_calls("dense", served_by="dense")
    assert "small Triton path is off" in message and "hidden gradient" in message


@pytest.mark.usefixtures("first_use")
def test_a_faulty_screen_gives_way_to_the_dense_engine(monkeypatch):
    from logitless.loss.screened import engine

    corrupt(monkeypatch, engine, "a dropped tile")
    (message,) = warnings_of_two_calls("screened", served_by="dense")
    assert "screened Triton path is off" in message and "weight gradient" in message


@pytest.mark.usefixtures("first_use")
def test_kernels_that_do_not_compile_give_one_warning(monkeypatch):
    def refuse(*arguments, **keywords):
        raise RuntimeError("out of shared memory")

    monkeypatch.setattr("logitless.kernels.launch.Kernel._launch", refuse)
    (message,) = warnings_of_two_calls("screened", served_by="portable")
    assert "out of shared memory" in message


@pytest.mark.usefixtures("first_use")
def test_a_full_device_is_no_verdict_on_the_kernels(monkeypatch):
    def exhausted(*arguments, **keywords):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("logitless.kernels.launch.Kernel._launch", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        outcome(linear_cross_entropy, peaked(20))
    assert selftest._obstacles == {}


def test_without_triton_the_portable_path_runs_after_one_warning():
    program = (
        "import sys, judging, problems\n"
        "from logitless.kernels import support\n"
        "support.DEVICE_TYPES.add('cpu')\n"
        "for name in ['triton', *(name for name in sys.modules if name.startswith('triton.'))]:\n"
        "    sys.modules.pop(name, None)\n"
        "from importlib.machinery import PathFinder\n"
        "find = PathFinder.find_spec\n"
        "PathFinder.find_spec = lambda name, *rest: None if name == 'triton' else find(name, *rest)\n"
        "for engine in ('screened', 'dense', 'dense'):\n"
        "    judging.check(engine, problems.peaked(), served_by='portable')"
    )
    printed = run_python("-W", "always", "-c", program, LOGITLESS="").stderr
    (warning,) = [line for line in printed.splitlines() if "UserWarning: logitless" in line]
    assert "ModuleNotFoundError" in warning and "triton" in warning
