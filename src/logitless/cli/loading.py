"""Loading a model by its folder or Hub name, with no pickles and none of its own code."""

from typing import Any

import torch


def load_config(name: str) -> Any:
    from transformers import AutoConfig
    from transformers.utils import find_adapter_config_file

    try:
        if find_adapter_config_file(name):  # transformers would load its weights even from a pickle
            raise ValueError("it is a PEFT adapter. Merge it into its base model first")
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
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
            name, config=config, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    except SafetensorError as error:
        raise ValueError(f"the weights of {name} are truncated or damaged ({error})") from error
    return model.to(device)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    load_config(name)
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Given no tokenizer files, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name} has no tokenizer files")
    return tokenizer
