"""Loading a model by its folder or Hub name, with no pickles and none of its own code."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from logitless.files import read_json

_MODEL_FILES = ("config.json", "generation_config.json", "model.safetensors.index.json")
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja"),
)


def _check_files(name: str, files: tuple[str, ...]) -> None:
    """Name a file that transformers cannot read, or would misread in silence.

    It passes over a generation config that it cannot parse, and puts a template's byte-order mark
    into the prompt.
    """
    for path in filter(Path.is_file, (Path(name, file) for file in files)):
        try:
            text = path.read_text(encoding="utf-8")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8") from error
        if text.startswith("\N{BYTE ORDER MARK}"):
            raise ValueError(f"{path} has a byte-order mark, which transformers misreads: save it without")
        if path.suffix == ".json":
            read_json(path)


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


def load_config(name: str) -> Any:
    from transformers import AutoConfig
    from transformers.utils import find_adapter_config_file

    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise ValueError(f"cannot load {name} as a model folder: there is no such folder")
    _check_files(name, _MODEL_FILES)
    with loading(f"{name} as a model folder or a Hub name"):
        if find_adapter_config_file(name):  # transformers would load its weights even from a pickle
            raise ValueError("it is a PEFT adapter. Merge it into its base model first")
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_model(name: str, dtype: torch.dtype | str, device: torch.device) -> Any:
    """A causal language model in evaluation mode."""
    from transformers import AutoModelForCausalLM

    config = load_config(name)
    with loading(f"the model {name}"):
        model = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    return model.to(device)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    load_config(name)
    _check_files(name, _TOKENIZER_FILES)
    with loading(f"the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Given no tokenizer files, transformers makes one that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer files")
        tokenizer("a")  # some settings are first read here
    return tokenizer
