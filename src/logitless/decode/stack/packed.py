"""Matrices stored in 8 or 4 bits a weight. The layout is a stored format.

8 bits: `codes` is int8 `[rows, width]` and `scales` is `[rows, 1]`. A weight is code times scale.
4 bits: `codes` is int16 `[rows, width / 4]` and `scales` is `[rows, width / 32]`. Of a group's eight words,
nibble p of word i holds column 8p + i, so one shift frees eight neighbours. A weight is (nibble - 8) times
scale. Scales are bfloat16, and may be negative.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

GROUP = 32
_CODES = {8: torch.int8, 4: torch.int16}
# The codes that a group's largest weight is tried at. Clipping it a little makes the others finer.
_REACHES = {8: (127.0,), 4: (-8.0, -8.8, -8.4, -7.6, -7.2, -6.8, 7.0, 7.4)}
_WEIGHTS_AT_ONCE = 2**24


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    codes: Tensor
    scales: Tensor
    bits: int

    def __post_init__(self) -> None:
        _check_bits(self.bits)
        if self.codes.dtype != _CODES[self.bits] or self.codes.ndim != 2:
            raise ValueError(
                f"{self.bits}-bit codes must be a {_CODES[self.bits]} matrix, "
                f"not {self.codes.dtype} {list(self.codes.shape)}"
            )
        rows, width = self.shape
        wanted = (rows, _groups(width, self.bits))
        if self.scales.dtype != torch.bfloat16 or self.scales.shape != wanted:
            raise ValueError(
                f"the scales must be torch.bfloat16 {list(wanted)}, "
                f"not {self.scales.dtype} {list(self.scales.shape)}"
            )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (4 if self.bits == 4 else 1)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def to(self, device: torch.device | str) -> "PackedMatrix":
        return PackedMatrix(self.codes.to(device), self.scales.to(device), self.bits)

    def __getitem__(self, rows: slice | Tensor) -> "PackedMatrix":
        return PackedMatrix(self.codes[rows], self.scales[rows], self.bits)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        levels = self.codes.unflatten(1, (self.scales.shape[1], -1))
        if self.bits == 4:
            levels = torch.cat([(levels >> shift & 15) - 8 for shift in (0, 4, 8, 12)], 2)
        return (levels * self.scales.float()[..., None]).flatten(1).to(dtype)


Matrix = Tensor | PackedMatrix


@torch.no_grad()
def pack_matrix(weight: Tensor, bits: int) -> PackedMatrix:
    """Round a `[rows, width]` matrix, with the scales that lose least. Never syncs."""
    _check_bits(bits)
    groups = _groups(weight.shape[1], bits)
    blocks = weight.split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1]))
    parts = [_pack(block.float().unflatten(1, (groups, -1)), bits) for block in blocks]
    codes, scales = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
    return PackedMatrix(codes, scales, bits)


def _pack(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    def levels_at(scales: Tensor) -> Tensor:
        return (groups / scales).nan_to_num_(0, 0, 0).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    candidates, errors = [], []
    for reach in _REACHES[bits]:
        levels = levels_at(largest / reach)
        fitted = (levels * groups).sum(2, keepdim=True) / levels.square().sum(2, keepdim=True).clamp_(min=1)
        scales = fitted.bfloat16()
        candidates.append(scales)
        errors.append((levels_at(scales) * scales - groups).square_().sum(2, keepdim=True))
    scales = torch.cat(candidates, 2).gather(2, torch.cat(errors, 2).argmin(2, keepdim=True))
    levels = levels_at(scales)
    if bits == 4:
        first, second, third, fourth = (levels.int() + 8).chunk(4, 2)
        levels = first | second << 4 | third << 8 | fourth << 12
    return levels.to(_CODES[bits]).flatten(1), scales.squeeze(2)


def _check_bits(bits: int) -> None:
    if bits not in _CODES:
        raise ValueError(f"a matrix is packed in 8 or 4 bits, not {bits}")


def _groups(width: int, bits: int) -> int:
    if bits == 4 and width % GROUP:
        raise ValueError(f"4-bit packing needs a width that is a multiple of {GROUP}, not {width}")
    return width // GROUP if bits == 4 else 1
