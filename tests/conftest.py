"""Markers and shared fixtures. Without one that chooses an engine, a CPU takes the portable path."""

import gc
import os

import pytest
import torch
import torch.distributed as dist
from machine import GPU
from torch.distributed.device_mesh import init_device_mesh

if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # pools in every worker would swamp the cores
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

pytest.register_assert_rewrite("judging", "replays")

MARKERS = {
    "gpu": "needs a CUDA GPU, and is skipped without one",
    "hub": "downloads a model from the Hugging Face Hub",
    "cpu_bound": "starts processes that gain nothing from a GPU",
    "rare_build": "on a GPU, compiles kernels that few other tests share",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.addinivalue_line("filterwarnings", "error:logitless. the .* Triton path is off")
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "ahead_of_time" not in item.nodeid)  # last, they would leave a worker idle
    for item in items:
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
    gc.freeze()  # or every full collection walks all that torch and transformers define


@pytest.fixture
def gated_kernels(monkeypatch):
    """The Triton engines serve once they pass their self-tests: compiled on a GPU, interpreted without."""
    pytest.importorskip("triton")
    monkeypatch.delenv("LOGITLESS", raising=False)
    if GPU:
        yield
        return
    import interpreter

    with interpreter.serving_cpu():
        yield


@pytest.fixture
def kernels(gated_kernels, monkeypatch):
    """The same, except that the interpreter is spared the self-tests, which have tests of their own."""
    if not GPU:
        for area in ("loss", "sampling", "sampling.denoising", "counter"):
            monkeypatch.setattr(f"logitless.{area}.selftest.first_use", lambda *_: None)


def ready(request, monkeypatch):
    """The fixture's parameter, once what it names is ready to serve."""
    if request.param == "portable":
        monkeypatch.setenv("LOGITLESS", "0")
    else:
        request.getfixturevalue("kernels")
    return request.param


engine = pytest.fixture(ready, name="engine", params=["portable", "dense", "screened"])
path = pytest.fixture(ready, name="path", params=["portable", "triton"])


@pytest.fixture
def replaying(kernels, monkeypatch):
    from replays import checker

    return checker(monkeypatch)


@pytest.fixture
def mesh():
    """A process group of one rank."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.fixture
def fresh_accelerate(monkeypatch):
    """Undoes what a trainer sets for the whole process."""
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
