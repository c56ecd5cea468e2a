import pytest
from machine import GPU


@pytest.fixture(params=["portable", "triton"])
def path(request, monkeypatch):
    """The name of the path that serves. The interpreter is spared the self-tests, which have their own."""
    if request.param == "portable":
        monkeypatch.setenv("LOGITLESS", "0")
    else:
        request.getfixturevalue("gated_kernels")
        if not GPU:
            monkeypatch.setattr("logitless.counter.selftest.first_use", lambda *_: None)
    return request.param
