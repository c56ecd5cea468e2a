"""What a draw is asked for, checked once, and what it gives."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Real = float | Tensor | Sequence[float]
Whole = int | Tensor | Sequence[int]

TILE = 128  # consecutive ids that share their largest noise
ROW_STRIDE = 0x2545F4914F6CDD1D  # between the seeds that one seed gives consecutive rows
CROWD = 129  # the fewest rows that can be `crowded`
COLDEST = 1e-30  # a lower temperature, if not 0, counts as this

# Each option's dtype, its limits, and those in words.
_LIMITS = {
    "temperature": (torch.float32, 0, 3e38, "finite and at least 0"),
    "top_k": (torch.int64, 0, 2**63 - 1, "a whole number, at least 0"),
    "top_p": (torch.float32, 0, 1, "between 0 and 1"),
    "min_p": (torch.float32, 0, 1, "between 0 and 1"),
    "seed": (torch.int64, -(2**63), 2**64 - 1, "a whole number that fits 64 bits"),
    "step": (torch.int64, 0, 2**32 - 1, "a whole number from 0 to 2**32 - 1"),
}
REAL = tuple(limits[0].is_floating_point for limits in _LIMITS.values())
# For each option, the type and range of a value that needs no conversion.
_PLAIN = [
    (float if own[0].is_floating_point else int, own[1], min(own[2], 2**63 - 1)) for own in _LIMITS.values()
]

# What a call needs of its logits. Top-p without top-k needs a row's whole mass.
ARGMAX, SEARCH, SOME_MASSES, MASSES, STATS = range(5)


class Sampled(NamedTuple):
    tokens: Tensor
    ok: Tensor  # false for a row with NaN, +inf, nothing but -inf, or an option out of range
    argmax: Tensor
    log_probs: Tensor | None = None
    entropy: Tensor | None = None

    @staticmethod
    def unwritten(rows: Tensor, stats: bool) -> "Sampled":
        dtypes = (torch.int64, torch.bool, torch.int64, *(torch.float32, torch.float32) * stats)
        return Sampled(*(rows.new_empty(rows.shape[0], dtype=dtype) for dtype in dtypes))

    def shaped(self, shape: torch.Size) -> "Sampled":
        return self if len(shape) == 1 else Sampled._make(x if x is None else x.view(shape) for x in self)


class Options(NamedTuple):
    """Each is a number, or a contiguous tensor of `[]` or `[rows]`."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    seed: Any
    step: Any

    def is_number(self, name: str, value: float) -> bool:
        own = getattr(self, name)
        return not isinstance(own, Tensor) and own == value

    def needs(self, vocab: int, stats: bool) -> int:
        """As far as the options that are numbers tell."""
        temperature, top_k, top_p, min_p = self[:4]
        if stats:
            return STATS
        numbers = type(top_k) is int and type(top_p) is float
        if type(temperature) is float and temperature == 0:
            return ARGMAX if numbers and type(min_p) is float else SEARCH
        if (type(top_k) is int and 0 < top_k < vocab) or (type(top_p) is float and top_p == 1):
            return SEARCH
        return MASSES if numbers else SOME_MASSES

    def split(self) -> tuple[list[Tensor | None], list[float], list[int]]:
        """As a custom op takes them: the tensors, the real numbers and the whole ones."""
        temperature, top_k, top_p, min_p, seed, step = (0 if isinstance(x, Tensor) else x for x in self)
        tensors = [x if isinstance(x, Tensor) else None for x in self]
        return tensors, [temperature, top_p, min_p], [top_k, seed, step]

    @staticmethod
    def joined(tensors: list[Tensor | None], reals: list[float], wholes: list[int]) -> "Options":
        given = zip(tensors, (reals[0], wholes[0], *reals[1:], *wholes[1:]), strict=True)
        return Options._make([number if x is None else x.contiguous() for x, number in given])

    def of_rows(self, span: slice) -> "Options":
        """The seed must be one a row."""
        return Options._make(x[span] if isinstance(x, Tensor) and x.ndim else x for x in self)

    def by_row(self, rows: int, device: torch.device) -> "Options":
        """The same as `[rows]` tensors."""
        seeded = self._replace(seed=row_seeds(self.seed, rows, device))
        return Options._make(
            value.expand(rows)
            if isinstance(value, Tensor)
            else torch.full((rows,), value, dtype=_LIMITS[name][0], device=device)
            for name, value in seeded._asdict().items()
        )


def crowded(rows: int, vocab: int) -> bool:
    """Whether the search gains more from several rows a multiprocessor than from a short wait for each."""
    return rows >= CROWD and rows * TILE > vocab


def checked_options(
    shape: torch.Size,
    device: torch.device,
    temperature: Real,
    top_k: Whole,
    top_p: Real,
    min_p: Real,
    seed: Whole | None,
    step: Whole,
) -> Options:
    """Options for rows of this `shape`. A tensor's values are judged on the device, by `ok`."""
    given = (temperature, top_k, top_p, min_p, 0 if seed is None else seed, step)
    values = [
        x if type(x) is kind and least <= x <= most else _checked(name, x, shape, device)
        for name, x, (kind, least, most) in zip(_LIMITS, given, _PLAIN, strict=True)
    ]
    if seed is None and (isinstance(values[0], Tensor) or values[0] != 0):
        values[4] = _fresh_seed(device)
    return Options._make(values)


def row_seeds(seed: Whole | None, rows: int, device: torch.device) -> Tensor:
    """One seed a row, which draws as `seed` does for the whole batch."""
    own = _fresh_seed(device) if seed is None else _checked("seed", seed, torch.Size([rows]), device)
    if isinstance(own, Tensor) and own.ndim:
        return own
    return torch.arange(rows, device=device) * ROW_STRIDE + own


def _fresh_seed(device: torch.device) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (), device=device)


def _checked(name: str, value: Any, shape: torch.Size, device: torch.device) -> Any:
    dtype = _LIMITS[name][0]
    if isinstance(value, (list, tuple)):
        value = torch.tensor([_number(name, x) for x in value], dtype=dtype, device="cpu")
    elif not isinstance(value, Tensor):
        return _number(name, value)
    if value.is_floating_point() and not dtype.is_floating_point:
        raise TypeError(f"{name} must hold whole numbers, not {value.dtype}")
    if value.device != device and value.device.type != "cpu":
        raise ValueError(f"{name} is on {value.device} but the rows are on {device}")
    if value.dtype != dtype or value.device != device or value.requires_grad:
        value = value.detach().to(device, dtype, non_blocking=True)
    if value.ndim == 0:
        return value
    if value.shape == shape:
        return value.contiguous() if value.ndim == 1 else value.contiguous().view(-1)
    # Leading dimensions come first, so `[batch]` gives one value to each sequence of `[batch, length]`.
    leading = value.shape + (1,) * (len(shape) - value.ndim)
    repeats = name != "seed" and len(leading) == len(shape)  # a repeated seed would repeat its noise
    if not repeats or any(own not in (1, size) for own, size in zip(leading, shape, strict=True)):
        raise ValueError(
            f"{name} must be a number or one value a row, {tuple(shape)}, not {tuple(value.shape)}"
        )
    return value.reshape(leading).expand(shape).contiguous().view(-1)


def _number(name: str, value: Any) -> float | int:
    dtype, least, most, meaning = _LIMITS[name]
    kinds: Any = (float, int, numbers.Real) if dtype.is_floating_point else (int, numbers.Integral)
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {meaning}, not {value!r}")
    number = float(value) if dtype.is_floating_point else int(value)
    if not least <= number <= most:
        raise ValueError(f"{name} must be {meaning}, not {value}")
    return number - 2**64 if not dtype.is_floating_point and number >= 2**63 else number
