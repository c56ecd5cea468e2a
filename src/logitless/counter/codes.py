"""The six-bit code, and the state of a matrix or a stack of them.

A weight is a visible value in {-1, 0, 1} and a hidden counter in (-ticks, ticks). The model sees the value
times its row's scale. A counter that reaches `ticks` carries into the value.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from logitless.kernels.tiles import ceil_div

MAX_TICKS = 11  # 3 * (2 * 11 - 1) = 63 codes
MIN_SCALE, MAX_SCALE = 1e-5, 10.0
GAIN = 0.7  # of new weights: the best of those measured
CHUNK = 16  # rows are padded to whole chunks, each of which is three aligned 32-bit words
_BLOCK_WEIGHTS = 2**20  # bounds the temporaries of PyTorch code


class State(NamedTuple):
    """Everything that is stored of weights shaped `[..., out, width]`."""

    codes: Tensor  # uint8 [..., out, row_bytes(width)]
    scale: Tensor  # float32 [..., out]
    moment: Tensor  # float32 [..., out]: the running mean of the squared gradient
    steps: Tensor  # int32 [..., out]: each row's updates so far, which key its next draws
    stream: Tensor  # int32 []: tells this layer's draws from another's
    width: int
    ticks: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scale.shape, self.width)

    def tensors(self) -> dict[str, Tensor]:
        return dict(zip(TENSORS, self[: len(TENSORS)], strict=True))  # type: ignore[arg-type]

    def copy_to(self, device: torch.device) -> "State":
        copies = {name: tensor.to(device, copy=True) for name, tensor in self.tensors().items()}
        return State(**copies, width=self.width, ticks=self.ticks)

    def blocks(self) -> Iterator[tuple[slice, "State"]]:
        """Views of a few rows at a time, each with its place among all the rows."""
        by_row = [tensor.flatten(0, self.scale.ndim - 1) for tensor in self.tensors().values() if tensor.ndim]
        for rows in row_blocks(self.scale.numel(), self.width):
            codes, scale, moment, steps = (tensor[rows] for tensor in by_row)
            yield rows, self._replace(codes=codes, scale=scale, moment=moment, steps=steps)


TENSORS = State._fields[:5]


def check_ticks(ticks: int) -> None:
    if type(ticks) is not int or not 1 <= ticks <= MAX_TICKS:
        raise ValueError(f"ticks must be a whole number from 1 to {MAX_TICKS} to fit six bits, not {ticks!r}")


def row_blocks(count: int, width: int) -> Iterator[slice]:
    height = ceil_div(_BLOCK_WEIGHTS, width)
    return (slice(start, start + height) for start in range(0, count, height))


def row_bytes(width: int) -> int:
    return ceil_div(width, CHUNK) * CHUNK * 3 // 4


def encode(value: Tensor, counter: Tensor, ticks: int) -> Tensor:
    return counter.add(value, alpha=2 * ticks - 1).add_(3 * ticks - 2)


def decode(code: Tensor, ticks: int) -> tuple[Tensor, Tensor]:
    """The value and the counter."""
    levels = 2 * ticks - 1
    value = (code - levels).clamp_(-1, 0) + (code - (2 * levels - 1)).clamp_(0, 1)  # a division is slower
    return value, code - value * levels - (3 * ticks - 2)


def pack(code: Tensor, ticks: int) -> Tensor:
    """Four codes to three bytes, lowest first. The padding is zero weights."""
    padded = pad(code.to(torch.uint8), (0, -code.shape[-1] % CHUNK), value=3 * ticks - 2)
    a, b, c, d = padded.unflatten(-1, (-1, 4)).unbind(-1)
    return torch.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], -1).flatten(-2)


def unpack(packed: Tensor, width: int | None = None) -> Tensor:
    """The codes as int8, with their padding unless `width` is given."""
    a, b, c = packed.unflatten(-1, (-1, 3)).unbind(-1)
    code = torch.stack([a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2], -1) & 63
    return code.flatten(-2)[..., :width].to(torch.int8)


def blank(shape: tuple[int, ...], ticks: int, stream: int, device: torch.device | str | None) -> State:
    """A state whose codes and scales are still to be written."""
    check_ticks(ticks)
    if min(shape) < 1:
        raise ValueError(f"counter weights need sizes of at least 1, not {shape}")
    *rows, width = shape
    return State(
        torch.empty(*rows, row_bytes(width), dtype=torch.uint8, device=device),
        torch.empty(rows, dtype=torch.float32, device=device),
        torch.zeros(rows, dtype=torch.float32, device=device),
        torch.zeros(rows, dtype=torch.int32, device=device),
        torch.tensor(stream % 2**31, dtype=torch.int32, device=device),
        width,
        ticks,
    )


def randomize(state: State, std: float, generator: torch.Generator | None = None) -> None:
    """Values uniform on {-1, 0, 1} with empty counters, scaled to this standard deviation."""
    for _, block in state.blocks():
        value = block.codes.new_empty(block.shape, dtype=torch.int8).random_(-1, 2, generator=generator)
        block.codes.copy_(pack(encode(value, torch.zeros_like(value), state.ticks), state.ticks))
    state.scale.fill_(std * 1.5**0.5)


def ternarize(state: State, dense: Tensor) -> float:
    """Write the ternary rows nearest to `dense`, and return the relative error. Counters keep the rest."""
    dense, ticks = dense.detach().flatten(0, -2), state.ticks
    squares = torch.zeros(2, dtype=torch.float32, device=dense.device)
    for rows, block in state.blocks():
        weight = dense[rows].float()
        size = weight.abs()
        value = weight.sign() * (size > 0.7 * size.mean(1, keepdim=True))
        scale = ((weight * value).sum(1) / value.abs().sum(1).clamp(min=1)).clamp(MIN_SCALE, MAX_SCALE)
        # A row of zeros has no size of its own, and at the least scale it could hardly learn.
        scale = scale.where(value.any(1), GAIN * (1.5 / state.width) ** 0.5)
        counter = (ticks * (weight / scale[:, None] - value)).round().clamp(1 - ticks, ticks - 1)
        block.codes.copy_(pack(encode(value, counter, ticks), ticks))
        block.scale.copy_(scale)
        squares += torch.stack([(weight - scale[:, None] * value).square().sum(), weight.square().sum()])
    lost, whole = squares.tolist()
    return (lost / whole) ** 0.5 if whole != 0 else 0.0


def flaw(state: State) -> str | None:
    """What makes a state that was read from outside unusable, or None."""
    if not 1 <= state.ticks <= MAX_TICKS:
        return f"{state.ticks} ticks do not fit six bits"
    if state.scale.ndim not in (1, 2) or min(state.shape) < 1:
        return f"{list(state.shape)} is not the shape of a matrix or a stack"
    model = blank(state.shape, state.ticks, 0, "meta")
    for (name, found), wanted in zip(state.tensors().items(), model.tensors().values(), strict=True):
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {found.dtype} {list(found.shape)}, not {wanted.dtype} {list(wanted.shape)}"
    count = 3 * (2 * state.ticks - 1)
    for _, block in state.blocks():
        code = unpack(block.codes)
        if (highest := int(code.max())) >= count:
            return f"it holds code {highest}, but with {state.ticks} ticks the codes end at {count - 1}"
        if (code[:, state.width :] != 3 * state.ticks - 2).any():
            return "the padding of its rows is not zero weights"
    if not (state.scale.isfinite() & (state.scale > 0)).all():
        return "a scale is not a positive finite number"
    if not (state.moment.isfinite() & (state.moment >= 0)).all():
        return "a second moment is negative or not finite"
    return None
