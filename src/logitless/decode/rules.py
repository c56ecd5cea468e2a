"""How a token is chosen, and when a sequence ends."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any


@dataclass(frozen=True)
class Rules:
    """The first four are `sample`'s options. Suppression and the penalty come before them."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress: tuple[int, ...] = ()
    stop: tuple[int, ...] = ()
    min_new_tokens: int = 0  # until then, the stop ids are suppressed
    pad: int = 0  # what a finished sequence reads and emits

    def __post_init__(self) -> None:
        for name, value in (self.filters | {"repetition_penalty": self.repetition_penalty}).items():
            if not isinstance(value, Real):
                raise TypeError(f"{name} must be one number for all sequences, not a {type(value).__name__}")
        for name, allowed, wanted in (
            ("temperature", 0 <= self.temperature < math.inf, "finite and at least 0"),
            ("top_k", isinstance(self.top_k, int) and self.top_k >= 0, "an integer of at least 0"),
            ("top_p", 0 <= self.top_p <= 1, "between 0 and 1"),
            ("min_p", 0 <= self.min_p <= 1, "between 0 and 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "positive and finite"),
        ):
            if not allowed:
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")

    @property
    def filters(self) -> dict[str, Any]:
        return {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
        }

    @property
    def suppresses(self) -> bool:
        return bool(self.suppress or (self.stop and self.min_new_tokens))

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1
