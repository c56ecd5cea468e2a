"""transformers' own OpenAI-compatible server, which has no hook, with our way of loading its model."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

LOOPBACK = "127.0.0.1"
_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_StockLoader: Any = getattr(model_manager, _LOADER)


class _Loader(_StockLoader):
    """Newer servers send their loader to another process, so each instance carries its function."""

    load: Callable[[str], Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.load = type(self).load
        super().__init__(*args, **kwargs)

    def _load_model(self, name_and_revision: str, **_: Any) -> Any:
        return self.load(name_and_revision.removesuffix("@main"))


def serve(name: str, load: Callable[[str], Any], port: int) -> None:
    """Serve `load(name)` until interrupted. `load` must be importable by another process."""
    _Loader.load = load
    with mock.patch.object(model_manager, _LOADER, _Loader):
        Serve(force_model=name, host=LOOPBACK, port=port)
