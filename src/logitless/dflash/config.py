"""A drafter's geometry, and its published `config.json`."""

import math
import warnings
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

_ARCHITECTURES = {1: "DFlashDraftModel", 2: "DFlash2DraftModel"}
_LAYER_TYPES = ("full_attention", "sliding_attention")
_SECOND_VERSION = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_NESTED = (
    "block_size",
    "mask_token_id",
    "target_layer_ids",
    "input_embedding_scale",
    "output_multiplier",
    "final_logit_softcapping",
    "target_fingerprint",
    *_SECOND_VERSION,
)
# Settings of related formats that would change the mathematics, with the one value that is computed here.
_ASSUMED = {
    "hidden_act": "silu",
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "sample_from_anchor": False,
}
_LARGEST_SIZE, _MOST_LAYERS, _LARGEST_BLOCK = 2**24, 1024, 256


class Visibility(NamedTuple):
    """Which keys a layer's rows see: none later if `causal`, and none `window` or more positions away."""

    causal: bool
    window: int | None


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """The fields have their published names. With the convolutions' and selector's four, it is DFlash 2."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int = 128
    vocab_size: int
    num_target_layers: int
    target_layer_ids: tuple[int, ...]
    mask_token_id: int
    rope_theta: float
    block_size: int = 16
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 32768
    attention_bias: bool = False
    layer_types: tuple[str, ...] | None = None
    sliding_window: int | None = None
    is_causal: bool | None = None
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None
    conv_kernel_size: int | None = None
    conv_group_size: int | None = None
    selector_rank: int | None = None
    selector_top_k: int | None = None
    target_fingerprint: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, list):
                object.__setattr__(self, field.name, tuple(value))
            if value is None and field.default is None:
                continue
            if field.type in (int, int | None):
                self._check_count(field.name, int(field.name != "mask_token_id"), _LARGEST_SIZE)
            elif field.type in (float, float | None):
                valid = type(value) in (int, float) and 0 < value < math.inf
                self._require(field.name, valid, "a positive number")
            elif field.type in (bool, bool | None):
                self._require(field.name, isinstance(value, bool), "true or false")
        self._check_relations()
        if "sliding_attention" not in (self.layer_types or ()):
            object.__setattr__(self, "layer_types", None)  # one spelling, so that equal configs compare equal

    def _check_relations(self) -> None:
        self._check_count("num_hidden_layers", 1, _MOST_LAYERS)
        self._check_count("block_size", 2, _LARGEST_BLOCK)
        self._check_count("mask_token_id", 0, self.vocab_size - 1)
        self._require("head_dim", self.head_dim % 2 == 0, "even")
        shared = self.num_attention_heads % self.num_key_value_heads == 0
        self._require("num_key_value_heads", shared, "a divisor of num_attention_heads")
        # Implementations disagree on whether a tap on the last layer passes the final norm.
        taps, last = self.target_layer_ids, self.num_target_layers - 2
        valid = isinstance(taps, tuple) and taps and all(type(i) is int and 0 <= i <= last for i in taps)
        self._require("target_layer_ids", valid, f"a list of layers from 0 to {last}, the last but one")
        if (types := self.layer_types) is not None:
            valid = isinstance(types, tuple) and all(kind in _LAYER_TYPES for kind in types)
            wanted = f"{' or '.join(_LAYER_TYPES)} for each of {self.num_hidden_layers} layers"
            self._require("layer_types", valid and len(types) == self.num_hidden_layers, wanted)
        if any(getattr(self, name) for name in _SECOND_VERSION):
            for name in _SECOND_VERSION:
                self._check_count(name, 1, self.vocab_size if name == "selector_top_k" else _LARGEST_SIZE)
            whole = self.hidden_size % (self.conv_group_size or 1) == 0
            self._require("conv_group_size", whole, "a divisor of hidden_size")

    def _check_count(self, name: str, least: int, most: int) -> None:
        value = getattr(self, name)
        self._require(
            name, type(value) is int and least <= value <= most, f"an integer from {least} to {most}"
        )

    def _require(self, name: str, holds: object, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")

    @property
    def version(self) -> int:
        return 2 if self.selector_rank else 1

    def visibility(self, layer: int) -> Visibility:
        sliding = self.layer_types is not None and self.layer_types[layer] == "sliding_attention"
        causal = sliding if self.is_causal is None else self.is_causal
        return Visibility(causal, self.sliding_window if sliding else None)

    def published(self) -> dict[str, Any]:
        """The content of `config.json`."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return {
            "architectures": [_ARCHITECTURES[self.version]],
            "model_type": "qwen3",
            "hidden_act": "silu",
            "use_sliding_window": self.sliding_window is not None,
            "layer_types": [_LAYER_TYPES[0]] * self.num_hidden_layers,
            **{name: value for name, value in given.items() if name not in _NESTED},
            "dflash_config": {name: value for name, value in given.items() if name in _NESTED},
        }

    @classmethod
    def from_published(cls, content: Any, source: Path) -> Self:
        """Read the content of a `config.json`. Errors name `source`."""
        try:
            return cls._parsed(_object(content, "the config"), source)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None

    @classmethod
    def _parsed(cls, content: dict[str, Any], source: Path) -> Self:
        named = content.get("architectures")
        if named is not None and named not in [[name] for name in _ARCHITECTURES.values()]:
            raise ValueError(f"its architecture is {named}, not {' or '.join(_ARCHITECTURES.values())}")
        nested, scaling, rotary = (
            _object(content.get(name) or {}, name)
            for name in ("dflash_config", "rope_scaling", "rope_parameters")
        )
        found = content | rotary | scaling | nested
        found.setdefault("rope_type", scaling.get("type"))
        found = {name: value for name, value in found.items() if value is not None}
        for name, assumed in _ASSUMED.items():
            if found.get(name, assumed) != assumed:
                raise ValueError(f"{name} is {found[name]!r}, and only {assumed!r} is supported")
        if not found.get("use_sliding_window"):
            found.pop("sliding_window", None)
        if not found.get("final_logit_softcapping"):
            found.pop("final_logit_softcapping", None)
        required = [field.name for field in fields(cls) if field.default is MISSING]
        required += _SECOND_VERSION if named == [_ARCHITECTURES[2]] else ()
        if missing := [name for name in required if name not in found]:
            raise ValueError(f"it lacks {', '.join(missing)}, which cannot be guessed")
        known = {field.name for field in fields(cls)}
        if unknown := sorted(nested.keys() - known - _ASSUMED.keys()):
            warnings.warn(f"{source}: ignoring {', '.join(unknown)} in dflash_config", stacklevel=2)
        return cls(**{name: found[name] for name in known & found.keys()})


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not {value!r}")
    return value
