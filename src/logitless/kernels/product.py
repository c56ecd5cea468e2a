"""The tile product, and the logits made from it."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from logitless.kernels import tiles

ROWS = tl.constexpr(tiles.ROWS)
LOG2E = tl.constexpr(1.4426950408889634)


def operand(matrix: Tensor, rows: int, step: int, described: bool) -> Tensor | TensorDescriptor:
    """A contiguous matrix as `tile_product` takes it."""
    return TensorDescriptor.from_tensor(matrix, [rows, step]) if described else matrix


@triton.jit
def tile_at(
    work: tl.tensor, row_tiles: tl.tensor, col_tiles: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row tile and column tile of a work index. A band of row tiles sweeps the columns together."""
    first = work // (col_tiles * BAND) * BAND
    height = tl.minimum(row_tiles - first, BAND)
    within = work % (col_tiles * BAND)
    return first + within % height, within // height


@triton.jit
def tile_product(
    a: tl.tensor,
    a_rows: tl.tensor,
    b: tl.tensor,
    b_rows: tl.tensor,
    dim: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    DESCRIBED: tl.constexpr = False,
    SUM: tl.constexpr = tl.float32,
    add_to: tl.tensor = None,
) -> tl.tensor:
    """`a[a_rows] @ b[b_rows].T`. Pointers take vectors of valid rows; descriptors take the first row."""
    total = tl.zeros((ROWS, COLS), SUM) if add_to is None else add_to
    if DESCRIBED:
        for start in range(0, dim, STEP):
            total = tl.dot(a.load([a_rows, start]), b.load([b_rows, start]).T, total, out_dtype=SUM)
    else:
        k = tl.arange(0, STEP)
        a_tile = a + a_rows.to(tl.int64)[:, None] * dim + k[None, :]
        b_tile = b + b_rows.to(tl.int64)[None, :] * dim + k[:, None]
        for start in range(0, dim, STEP):
            inside = k < dim - start
            left, right = (
                tl.load(a_tile + start, inside[None, :], 0),
                tl.load(b_tile + start, inside[:, None], 0),
            )
            total = tl.dot(left, right, total, out_dtype=SUM)
    return total


@triton.jit
def block_product(
    a: tl.tensor,
    a_first: tl.tensor,
    a_count: tl.tensor,
    b: tl.tensor,
    b_first: tl.tensor,
    b_count: tl.tensor,
    dim: tl.tensor,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    DESCRIBED: tl.constexpr,
    SUM: tl.constexpr = tl.float32,
    add_to: tl.tensor = None,
) -> tl.tensor:
    """The tile product of consecutive rows. Results past either operand's end are meaningless."""
    if DESCRIBED:
        a_rows, b_rows = a_first, b_first
    else:
        a_rows = tl.minimum(a_first + tl.arange(0, ROWS), a_count - 1)
        b_rows = tl.minimum(b_first + tl.arange(0, COLS), b_count - 1)
    return tile_product(a, a_rows, b, b_rows, dim, COLS, STEP, DESCRIBED, SUM, add_to)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The closed form cancels near zero, where two terms of the series are exact to float32.
    root = tl.rsqrt(tl.exp2(x * (2 * LOG2E)) + 1)  # cheaper than a division
    closed = 1 - 2 * root * root
    return tl.where(tl.abs(x) < 1 / 32, x - x * x * x * (1 / 3), closed)


@triton.jit
def rough_tanh(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Within 2**-11."""
    if PTX:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return tanh(x)


@triton.jit
def to_logits(
    products: tl.tensor, entries: tl.tensor, bias: tl.tensor, scale: tl.tensor, softcap: tl.tensor
) -> tl.tensor:
    """Bias, scale and cap. `entries` are the valid ids along the last axis of `products`."""
    if bias is not None:
        products += tl.load(bias + entries).to(tl.float32)
    if softcap is not None:
        logits = softcap * tanh(products * (scale / softcap))
    else:
        logits = products * scale
    return logits


@triton.jit
def through_cap(gradient: tl.tensor, logits: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """A gradient with respect to capped logits, taken back through the cap."""
    if softcap is not None:
        ratio = logits * (1 / softcap)
        gradient *= 1 - ratio * ratio
    return gradient
