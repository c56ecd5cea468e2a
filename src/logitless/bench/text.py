"""Text to train on or to capture a head with."""

import argparse
import dataclasses
import difflib
import inspect
from pathlib import Path
from pydoc_data.topics import topics


def read_text(path: Path | None) -> str:
    """The text of a UTF-8 file; with no file, documentation and code that come with Python."""
    if path is None:
        code = [inspect.getsource(module) for module in (argparse, dataclasses, difflib, inspect)]
        return "\n\n".join([*topics.values(), *code])
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from error
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror}") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it contains NUL bytes): save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text
