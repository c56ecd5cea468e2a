"""Which engine served each call, for reports, benchmarks and tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listeners: ContextVar[tuple[list[str], ...]] = ContextVar("engine_listeners", default=())


@contextmanager
def record_engines() -> Iterator[list[str]]:
    """Collect "portable", "dense" or "screened" for each forward pass of a loss in this context."""
    engines: list[str] = []
    token = _listeners.set((*_listeners.get(), engines))
    try:
        yield engines
    finally:
        _listeners.reset(token)


def announce(engine: str) -> None:
    for engines in _listeners.get():
        engines.append(engine)
