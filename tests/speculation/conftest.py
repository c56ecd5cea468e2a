import pytest
from speculation.speculating import Oracle


@pytest.fixture
def always_pays(monkeypatch):
    """A tiny drafter is as large as its tiny target, and would soon be dropped."""
    monkeypatch.setattr("logitless.dflash.speculation.round_cost", lambda *_: 1.0)


@pytest.fixture
def oracle(monkeypatch, always_pays):
    return Oracle(monkeypatch)
