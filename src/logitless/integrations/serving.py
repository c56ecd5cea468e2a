"""transformers' own OpenAI-compatible server, which has no hook, with our way of loading its model."""

import copy
from collections.abc import Callable
from typing import Any
from unittest import mock

from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import BaseHandler

LOOPBACK = "127.0.0.1"
_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_StockLoader: Any = getattr(model_manager, _LOADER)
_SETTINGS = next(
    n for n in ("_build_generation_kwargs", "_build_generation_config") if hasattr(BaseHandler, n)
)
_stock_settings = getattr(BaseHandler, _SETTINGS)


class _Loader(_StockLoader):
    """Newer servers send their loader to another process, so each instance carries its function."""

    load: Callable[[str], Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.load = type(self).load
        super().__init__(*args, **kwargs)

    def _load_model(self, name_and_revision: str, **_: Any) -> Any:
        return self.load(name_and_revision.removesuffix("@main"))


def _settings(handler: Any, body: dict[str, Any], defaults: Any, *args: Any, **kwargs: Any) -> Any:
    """The stock server never turns sampling on, so a greedy model would ignore a request's temperature."""
    if body.get("temperature") is not None or body.get("top_p") is not None:
        defaults = copy.deepcopy(defaults)
        defaults.do_sample = True  # it turns sampling off again at temperature 0
    return _stock_settings(handler, body, defaults, *args, **kwargs)


def serve(name: str, load: Callable[[str], Any], port: int) -> None:
    """Serve `load(name)` until interrupted. `load` must be importable by another process."""
    _Loader.load = load
    with (
        mock.patch.object(model_manager, _LOADER, _Loader),
        mock.patch.object(BaseHandler, _SETTINGS, _settings),
    ):
        Serve(force_model=name, host=LOOPBACK, port=port)
