"""Each row's options as the kernels read them. One build serves numbers and tensors alike."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import kernel
from logitless.kernels.noise import stream_keys
from logitless.kernels.tiles import ceil_div
from logitless.sampling import layout
from logitless.sampling import options as limits
from logitless.sampling.options import Options

_FIELDS = tl.constexpr(8)
_COUNTERS = tl.constexpr(layout.COUNTERS)
_ROWS = tl.constexpr(128)
_ROW_STRIDE = tl.constexpr(limits.ROW_STRIDE)
_COLDEST = tl.constexpr(limits.COLDEST)
_NAMES = [f"{name}_{part}" for name in Options._fields for part in ("stride", "number")]


@triton.jit
def _option(
    values: tl.tensor, stride: tl.tensor, number: tl.tensor, row: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """A negative stride stands for the number."""
    own = tl.load(values + row * stride, (row < rows) & (stride >= 0), 0)
    return tl.where(stride < 0, tl.cast(number, own.dtype), own)


@kernel("rows", "vocab", *_NAMES)
def _settle(
    settings: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    temperatures: tl.tensor,
    temperature_stride: tl.tensor,
    temperature_number: tl.tensor,
    top_ks: tl.tensor,
    top_k_stride: tl.tensor,
    top_k_number: tl.int64,
    top_ps: tl.tensor,
    top_p_stride: tl.tensor,
    top_p_number: tl.tensor,
    min_ps: tl.tensor,
    min_p_stride: tl.tensor,
    min_p_number: tl.tensor,
    seeds: tl.tensor,
    seed_stride: tl.tensor,
    seed_number: tl.int64,
    steps: tl.tensor,
    step_stride: tl.tensor,
    step_number: tl.int64,
    greedy_temperature: tl.tensor,
    start: tl.tensor,
    counters: tl.tensor,
) -> None:
    row = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    temperature = _option(temperatures, temperature_stride, temperature_number, row, rows)
    top_k = _option(top_ks, top_k_stride, top_k_number, row, rows)
    top_p = _option(top_ps, top_p_stride, top_p_number, row, rows)
    min_p = _option(min_ps, min_p_stride, min_p_number, row, rows)
    seed = _option(seeds, seed_stride, seed_number, row, rows)
    seed += tl.where(seed_stride > 0, 0, row).to(tl.int64) * _ROW_STRIDE
    first, second = stream_keys(seed, _option(steps, step_stride, step_number, row, rows))
    valid = (temperature >= 0) & (temperature < float("inf")) & (top_k >= 0)
    valid &= (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    greedy = (temperature == 0) | ~valid

    own, live = settings + row.to(tl.int64) * _FIELDS, row < rows
    tl.store(
        own, tl.div_rn(1.0, tl.where(greedy, greedy_temperature, tl.maximum(temperature, _COLDEST))), live
    )
    tl.store(own + 1, tl.where(greedy, 1, tl.where(top_k < vocab, top_k, 0)).to(tl.float32), live)
    tl.store(own + 2, top_p, live)
    tl.store(own + 3, tl.log(min_p), live)
    tl.store(own + 4, first.to(tl.float32, bitcast=True), live)
    tl.store(own + 5, second.to(tl.float32, bitcast=True), live)
    tl.store(own + 6, valid.to(tl.float32), live)
    if counters is not None:
        tl.store(counters + row, tl.load(start + row, row < _COUNTERS), row < _COUNTERS)


@triton.jit
def coldness_of(settings: tl.tensor, row: tl.tensor) -> tl.tensor:
    """One over the temperature."""
    return tl.load(settings + row * _FIELDS)


@triton.jit
def filters_of(settings: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Top-k (0 for none, 1 for a greedy row), top-p and the logarithm of min-p."""
    own = settings + row * _FIELDS
    return tl.load(own + 1).to(tl.int32), tl.load(own + 2), tl.load(own + 3)


@triton.jit
def keys_of(settings: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    own = settings + row * _FIELDS
    return tl.load(own + 4).to(tl.uint32, bitcast=True), tl.load(own + 5).to(tl.uint32, bitcast=True)


@triton.jit
def is_valid(settings: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(settings + row * _FIELDS + 6) != 0


def settle(
    options: Options,
    rows: int,
    vocab: int,
    device: torch.device,
    greedy_temperature: float = 1.0,
    copied: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`greedy_temperature` is the one at which a greedy row's statistics are taken.

    The first of `copied` gives the second, a call's counters, their starting values, which saves a launch.
    """
    settings = torch.empty(rows, _FIELDS.value, dtype=torch.float32, device=device)
    arguments: list[Any] = []
    unread = {True: settings, False: settings.view(torch.int64)}
    for value, real in zip(options, limits.REAL, strict=True):
        if isinstance(value, Tensor):
            arguments += value, value.ndim, 0.0 if real else 0
        else:
            arguments += unread[real], -1, value
    _settle[(ceil_div(rows, _ROWS.value),)](
        settings, rows, vocab, *arguments, greedy_temperature, *(copied or (None, None))
    )
    return settings
