import pytest
from speculation.speculating import Oracle

from logitless.decode.loop import AHEAD
from logitless.dflash.speculation import Speculator


@pytest.fixture
def always_pays(monkeypatch):
    """A tiny drafter is as large as its tiny target, and would soon be dropped."""
    monkeypatch.setattr("logitless.dflash.speculation.round_cost", lambda *_: 1.0)


@pytest.fixture
def oracle(monkeypatch, always_pays):
    """Rounds also run ahead of the host, as on a GPU."""
    columns = Speculator.columns
    monkeypatch.setattr(Speculator, "columns", lambda engine, ahead: columns(engine, AHEAD))
    return Oracle(monkeypatch)
