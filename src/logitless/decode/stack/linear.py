"""The product of a few rows with a dense or packed matrix, on any device."""

from typing import NamedTuple

import torch
from torch import Tensor

from logitless.decode.stack import tiles
from logitless.decode.stack.layers import Linear
from logitless.decode.stack.packed import Matrix, PackedMatrix, pack_matrix
from logitless.head import product32
from logitless.kernels.support import on_device, unsupported
from logitless.verify.rule import compare
from logitless.verify.selftest import Results, first_use

_WEIGHTS_AT_ONCE = 2**24


class Variant(NamedTuple):
    """What selects a different build of the kernel."""

    device: torch.device
    dtype: torch.dtype
    result_dtype: torch.dtype
    width: int
    bits: int
    tile: tiles.ProductTile


@torch.no_grad()
def linear(x: Tensor, matrix: Matrix, dtype: torch.dtype | None = None) -> Tensor:
    """`x @ matrix.T`, summed in float32 and given in `dtype`, by default that of `x`. It has no gradient.

    The first call for a shape tests the kernel, so make it before capturing a CUDA graph.
    """
    (outputs, width), dtype = matrix.shape, dtype or x.dtype
    if x.shape[-1] != width or x.device != matrix.device:
        raise ValueError(
            f"the rows have width {x.shape[-1]} on {x.device}, but the matrix {width} on {matrix.device}"
        )
    if isinstance(matrix, Tensor) and matrix.dtype != x.dtype:
        raise ValueError(f"the rows are {x.dtype} but the matrix is {matrix.dtype}")
    rows = x.reshape(-1, width)
    if isinstance(matrix, PackedMatrix):
        bits = matrix.bits
        suits = x.dtype == torch.bfloat16 and matrix.codes.is_contiguous() and matrix.scales.is_contiguous()
    else:
        bits, suits = 16, len(rows) <= tiles.MOST_ROWS and matrix.is_contiguous()
    if suits and len(rows) and outputs and not unsupported(x.device, x.dtype):
        tile = tiles.product_tile(x.device, len(rows), outputs, width, bits, False, False)
        variant = Variant(x.device, x.dtype, dtype, width, bits, tile)
        if not first_use(self_test, "product", variant, x.device):
            return _by_kernel(rows.contiguous(), matrix, variant).view(*x.shape[:-1], outputs)
    return _portable(rows, matrix).to(dtype).view(*x.shape[:-1], outputs)


def _portable(rows: Tensor, matrix: Matrix) -> Tensor:
    if isinstance(matrix, Tensor):
        return product32(rows, matrix.T)
    step = max(1, _WEIGHTS_AT_ONCE // matrix.shape[1])
    blocks = (matrix[start : start + step] for start in range(0, matrix.shape[0], step))
    return torch.cat([product32(rows, block.dense(rows.dtype).T) for block in blocks], 1)


def _by_kernel(rows: Tensor, matrix: Matrix, variant: Variant) -> Tensor:
    from logitless.decode.stack.product import product

    with on_device(rows.device):
        return product(rows, [Linear(matrix)], variant.result_dtype, chained=False, tile=variant.tile)[0]


def self_test(path: str, variant: Variant) -> Results:
    device, dtype, _, width, bits, _ = variant
    generator = torch.Generator("cpu").manual_seed(0)
    rows, weight = (
        torch.randn(count, width, generator=generator, device="cpu", dtype=torch.float32).to(dtype)
        for count in (19, 80)
    )
    matrix = weight if bits == 16 else pack_matrix(weight, bits)
    exact = matrix.double() if isinstance(matrix, Tensor) else matrix.dense(torch.float64)
    result = _by_kernel(rows.to(device), matrix.to(device), variant).cpu()
    return {"product": compare(result, _portable(rows, matrix), rows.double() @ exact.T)}
