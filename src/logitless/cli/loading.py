"""Loading a model by its folder or Hub name, with no pickles and none of its own code."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from logitless.files import read_json

_SETTINGS = (
    *("config.json", "generation_config.json", "model.safetensors.index.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt"),
)


@contextmanager
def readable(name: str) -> Iterator[str]:
    """A name under which transformers reads the model as it was meant.

    It passes over a generation config that it cannot parse, and takes a byte-order mark or a bare CR for
    text. So a folder's settings are checked, and one that has those is mirrored by links and plain copies.
    """
    plain = {}
    for path in filter(Path.is_file, (Path(name, file) for file in _SETTINGS)):
        saved = path.read_bytes()
        with loading(str(path)):
            text = re.sub(r"\r(?!\n)", "\n", saved.decode(json.detect_encoding(saved))).encode()
        if path.suffix == ".json":
            read_json(path)
        if text != saved:
            plain[path] = text
    if not plain:
        yield name
        return
    with TemporaryDirectory() as mirror:
        for path in Path(name).iterdir():
            if path in plain:
                Path(mirror, path.name).write_bytes(plain[path])
            else:
                Path(mirror, path.name).symlink_to(path.resolve())
        yield mirror


@contextmanager
def loading(what: str) -> Iterator[None]:
    """A wrong value in a model's files can raise anything inside transformers."""
    from safetensors import SafetensorError

    try:
        yield
    except (ImportError, torch.OutOfMemoryError):
        raise
    except SafetensorError as error:
        raise ValueError(f"cannot load {what}: its weights are truncated or damaged ({error})") from error
    except Exception as error:
        cause = re.sub(r":\n\s*", ": ", str(error).strip()).partition("\n")[0]
        kind = "" if isinstance(error, OSError | ValueError) else f"{type(error).__name__}: "
        raise ValueError(f"cannot load {what}: {kind}{cause}") from error


@contextmanager
def _opened(name: str) -> Iterator[tuple[str, Any]]:
    """A readable name, and the config there."""
    from transformers import AutoConfig
    from transformers.utils import find_adapter_config_file

    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise ValueError(f"cannot load {name} as a model folder: there is no such folder")
    with readable(name) as source:
        with loading(f"{name} as a model folder or a Hub name"):
            if find_adapter_config_file(source):  # transformers would load its weights even from a pickle
                raise ValueError("it is a PEFT adapter. Merge it into its base model first")
            config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        yield source, config


def load_config(name: str) -> Any:
    with _opened(name) as (_, config):
        return config


def load_model(name: str, dtype: torch.dtype | str, device: torch.device) -> Any:
    """A causal language model in evaluation mode."""
    from transformers import AutoModelForCausalLM

    with _opened(name) as (source, config), loading(f"the model {name}"):
        model = AutoModelForCausalLM.from_pretrained(
            source, config=config, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    return model.to(device)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with _opened(name) as (source, _), loading(f"the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        # Given no tokenizer files, transformers makes one that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer files")
        tokenizer("a")  # some settings are first read here
    return tokenizer
