"""Loading a model by its folder or Hub name, with no pickles and none of its own code."""

import atexit
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from logitless.files import read_json

_SETTINGS = ("*config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "*.index.json")


def readable(name: str) -> str:
    """A name under which transformers reads the model as it was meant.

    It takes only plain UTF-8, and passes over a generation config that it cannot parse. So a folder's
    settings are checked here, and one with other encodings is mirrored by links and clean copies.
    """
    folder = Path(name)
    if not folder.is_dir():
        if name.startswith((".", "/", "~")):
            raise ValueError(f"cannot load {name} as a model folder: there is no such folder")
        return name
    paths = [path for pattern in _SETTINGS for path in folder.glob(pattern) if not path.name.startswith(".")]
    for path in paths:
        read_json(path)
    encodings = {path: json.detect_encoding(path.read_bytes()) for path in (*paths, *folder.glob("*.jinja"))}
    foreign = [path for path, encoding in encodings.items() if encoding != "utf-8"]
    if not foreign:
        return name
    mirror = Path(tempfile.mkdtemp(prefix="logitless-"))
    atexit.register(shutil.rmtree, mirror)
    for path in folder.iterdir():
        if path in foreign:
            (mirror / path.name).write_text(path.read_text(encodings[path]), "utf-8")
        else:
            (mirror / path.name).symlink_to(path.resolve())
    return str(mirror)


def load_config(name: str) -> Any:
    from transformers import AutoConfig
    from transformers.utils import find_adapter_config_file

    source = readable(name)
    try:
        if find_adapter_config_file(source):  # transformers would load its weights even from a pickle
            raise ValueError("it is a PEFT adapter. Merge it into its base model first")
        return AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load {name} as a model folder or a Hub name: {cause}") from error


def load_model(name: str, dtype: torch.dtype | str, device: torch.device) -> Any:
    """A causal language model in evaluation mode."""
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM

    config = load_config(name)
    try:
        model = AutoModelForCausalLM.from_pretrained(
            readable(name), config=config, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    except SafetensorError as error:
        raise ValueError(f"the weights of {name} are truncated or damaged ({error})") from error
    return model.to(device)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    load_config(name)
    tokenizer = AutoTokenizer.from_pretrained(readable(name), trust_remote_code=False)
    # Given no tokenizer files, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name} has no tokenizer files")
    return tokenizer
