"""Reading one `generate` call: what a step can do by itself, and what is left to the host."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor
from transformers.generation.configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS, GenerationMode

from logitless.decode.rules import Rules

# In the order that both transformers and `sample` apply them.
_FILTERS = {
    hf.TemperatureLogitsWarper: "temperature",
    hf.TopKLogitsWarper: "top_k",
    hf.TopPLogitsWarper: "top_p",
    hf.MinPLogitsWarper: "min_p",
}
_TEXT_INPUTS = {"input_ids", "attention_mask", "logits_to_keep"}
_MODALITY_MARKS = {"token_type_ids", "mm_token_type_ids"}  # a multimodal processor gives zeros for text


class Request(NamedTuple):
    """If `watched`, the host sees every step's logits, and `rules` holds only the filters."""

    input_ids: Tensor
    config: Any
    rules: Rules
    budget: int
    watched: bool
    processors: Any  # those before the filters
    filters: Any
    criteria: Any  # those that the host must ask
    pad: int | None  # None if finished sequences go on, as they do without stop ids
    streamer: Any


def argument_obstacle(model: Any, config: Any, inputs: dict[str, Any]) -> str | None:
    """Why a call with this prepared config and these model inputs must run stock."""
    mode = config.get_generation_mode()
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return f"the call asks for {mode.value.replace('_', ' ')}"
    if config.cache_implementation not in (None, "dynamic", *ALL_STATIC_CACHE_IMPLEMENTATIONS):
        return f"the call asks for the {config.cache_implementation} cache"
    if config.use_cache is False:
        return "use_cache is off"
    if config.prefill_chunk_size is not None:
        return "the call asks for a chunked prefill"
    if config.is_assistant:
        return "the model is another's assistant"
    for name, value in inputs.items():
        if value is None or value is False or name in _TEXT_INPUTS:
            continue
        if name not in _MODALITY_MARKS or model.config.get_text_config() is model.config or value.any():
            return f"the call passes {name}"
    return None


def read_request(
    input_ids: Tensor, config: Any, processors: list[Any], criteria: list[Any], streamer: Any, vocab: int
) -> Request:
    width = input_ids.shape[1]
    ends = [criterion.max_length for criterion in criteria if type(criterion) is hf.MaxLengthCriteria]
    stop = {
        i for criterion in criteria if type(criterion) is hf.EosTokenCriteria for i in _stop_ids(criterion)
    }
    others = [c for c in criteria if type(c) not in (hf.MaxLengthCriteria, hf.EosTokenCriteria)]
    pad = int(config._pad_token_tensor) if any(hasattr(c, "eos_token_id") for c in criteria) else None

    front, options = list(processors), {"temperature": float(config.do_sample or 0)}
    for kind, name in reversed(_FILTERS.items() if config.do_sample else ()):
        if front and type(last := front[-1]) is kind and _plain_filter(last):
            options[name] = getattr(front.pop(), name)
    rules = Rules(**options, pad=pad if pad is not None and 0 <= pad < vocab else 0)  # type: ignore[arg-type]
    whole = _absorbed(replace(rules, stop=tuple(sorted(stop))), front, width)
    # A returned cache holds pads after a sequence's end, so the step must learn of that end at once.
    outputs = config.return_dict_in_generate and (config.output_scores or config.output_logits or others)
    watched = bool(outputs) or whole is None
    return Request(
        input_ids,
        config,
        rules if watched or whole is None else whole,
        max(1, min(ends, default=config.max_length) - width),
        watched,
        hf.LogitsProcessorList(front),
        hf.LogitsProcessorList(processors[len(front) :]),
        hf.StoppingCriteriaList(criteria if watched else others),
        pad,
        streamer,
    )


def penalised_ids(request: Request) -> Tensor | None:
    """The prompts' ids that count as repeats. Some versions of transformers count the padding."""
    if not request.rules.penalises:
        return None
    ids = request.input_ids.long()
    (penalty,) = (each for each in request.processors if type(each) is hf.RepetitionPenaltyLogitsProcessor)
    counted = torch.arange(ids.shape[1], device=ids.device) >= _ignored(penalty).to(ids.device)
    return ids.where(counted, ids[:, -1:])


def _ignored(penalty: Any) -> Tensor:
    return torch.as_tensor(0 if penalty.prompt_ignore_length is None else penalty.prompt_ignore_length).view(
        -1, 1
    )


def _stop_ids(holder: Any) -> list[int]:
    return torch.as_tensor(holder.eos_token_id).flatten().tolist()


def _plain_filter(warper: Any) -> bool:
    return (
        getattr(warper, "filter_value", -math.inf) == -math.inf
        and vars(warper).get("min_tokens_to_keep", 1) == 1
    )


def _absorbed(rules: Rules, processors: list[Any], width: int) -> Rules | None:
    """Rules that do these processors' work too, if there are any."""
    for processor in processors:
        kind = type(processor)
        if kind is hf.SuppressTokensLogitsProcessor:
            rules = replace(rules, suppress=(*rules.suppress, *processor.suppress_tokens.int().tolist()))
        elif kind is hf.RepetitionPenaltyLogitsProcessor:
            if rules.penalises or _ignored(processor).max() >= width:
                return None
            rules = replace(rules, repetition_penalty=processor.penalty)
        elif kind in (hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor):
            if set(_stop_ids(processor)) != set(rules.stop):
                return None
            least = vars(processor).get("min_length")
            least = processor.prompt_length_to_skip + processor.min_new_tokens if least is None else least
            rules = replace(rules, min_new_tokens=max(rules.min_new_tokens, least - width))
        else:
            return None
    return rules
