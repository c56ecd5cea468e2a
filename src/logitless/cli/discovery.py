"""Commands are modules, found where they lie."""

import importlib
import pkgutil
from types import ModuleType


def modules_with(function: str, package: str) -> dict[str, ModuleType]:
    """The modules directly in `package` that define `function`, by their own names."""
    names = [found.name for found in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    modules = {name: importlib.import_module(f"{package}.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, function)}
