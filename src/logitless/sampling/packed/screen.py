"""Upper bounds on every logit, and a likely value for each tile's best, from the low-bit codes."""

import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.product import to_logits
from logitless.kernels.softmax import LOWEST, NOTHING
from logitless.kernels.tiles import tiles_for
from logitless.sampling.draw_kernels import nan_first
from logitless.sampling.gumbel_kernels import TILE
from logitless.sampling.layout import Codes
from logitless.sampling.packed.codes import ERROR, FINE, PLANE, RAW, SHIFT, SIZE, STEP, Coded
from logitless.sampling.packed.exact import penalized
from logitless.sampling.penalties import Penalties

_SIGMAS = 4.0  # a likely value is this many typical errors below the coded one
SCREEN = {8: (4, 3), 16: (4, 3), 32: (4, 2), 64: (4, 2)}  # warps and stages, by block


@triton.jit
def _fourth(first: tl.tensor, second: tl.tensor, third: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:  # four codes an instruction
        codes = tl.inline_asm_elementwise(
            "{ .reg .b32 a, b, c; shl.b32 a, $1, 6; shl.b32 b, $2, 4; shl.b32 c, $3, 2;"
            "and.b32 a, a, 0xC0C0C0C0; lop3.b32 a, a, b, 0x30303030, 0xF8; lop3.b32 $0, a, c, 0x0C0C0C0C, 0xF8; }",
            "=r,r,r,r",
            [first, second, third],
            tl.int8,
            is_pure=True,
            pack=4,
        )
    else:
        codes = (first << 6) | ((second & 3) << 4) | ((third & 3) << 2)
    return codes


@triton.jit
def coded_product(
    codes: tl.tensor,
    hidden_codes: tl.tensor,
    tile: tl.tensor,
    block: tl.tensor,
    units: tl.tensor,
    PLANES: tl.constexpr,
    COLS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """`[TILE, COLS]` sums of products of codes."""
    lane = tl.arange(0, PLANE)
    left = codes + tile.to(tl.int64) * units * (PLANES * TILE * PLANE)
    right = hidden_codes + block.to(tl.int64) * units * (4 * COLS * PLANE)
    left += tl.arange(0, TILE)[:, None] * PLANE + lane[None, :]
    right += tl.arange(0, COLS)[None, :] * PLANE + lane[:, None]
    total = tl.zeros((TILE, COLS), tl.int32)
    for _ in range(units):
        first, second, third = tl.load(left), tl.load(left + TILE * PLANE), tl.load(left + 2 * TILE * PLANE)
        if PLANES == 4:
            fourth = tl.load(left + 3 * TILE * PLANE)
        else:
            fourth = _fourth(first, second, third, PTX)
        planes = first, second, third, fourth
        for plane in tl.static_range(4):
            total = tl.dot(planes[plane], tl.load(right + plane * COLS * PLANE), total, out_dtype=tl.int32)
        left, right = left + PLANES * TILE * PLANE, right + 4 * COLS * PLANE
    return total


@triton.jit
def bracket(
    total: tl.tensor,
    entry_facts: tl.tensor,
    entry_stride: tl.tensor,
    row_facts: tl.tensor,
    row_stride: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The coded `[entries, rows]` products, and how far the exact ones can be from them."""
    middle = total * tl.load(entry_facts + entry_stride * STEP) * tl.load(row_facts + row_stride * STEP)
    middle += tl.load(entry_facts + entry_stride * SHIFT) + tl.load(row_facts + row_stride * SHIFT)
    radius = tl.load(entry_facts + entry_stride * ERROR) * tl.load(row_facts + row_stride * SIZE)
    radius += tl.load(entry_facts + entry_stride * SIZE) * tl.load(row_facts + row_stride * ERROR)
    radius += tl.load(entry_facts + entry_stride * RAW) * tl.load(row_facts + row_stride * RAW)
    return middle, radius


@kernel("rows", "vocab", "blocks", "units", "suppress_stride")
def _screen(
    codes: tl.tensor,
    facts: tl.tensor,
    hidden_codes: tl.tensor,
    hidden_facts: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    blocks: tl.tensor,
    units: tl.tensor,
    margin: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    suppress: tl.tensor,
    suppress_stride: tl.tensor,
    seen: tl.tensor,
    penalty: tl.tensor,
    uppers: tl.tensor,
    tops: tl.tensor,
    likely: tl.tensor,
    PLANES: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    tile, block, tiles = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.cdiv(vocab, TILE)
    total = coded_product(codes, hidden_codes, tile, block, units, PLANES, BLOCK * DEPTH, PTX).to(tl.float32)
    if DEPTH == 2:
        coarse, fine = tl.split(tl.reshape(total, (TILE, BLOCK, 2)))
        total = coarse + fine * (1 / FINE)
    lane, slot = tl.arange(0, TILE)[:, None], block * BLOCK + tl.arange(0, BLOCK)
    entry, row = tile * TILE + lane, tl.minimum(slot, rows - 1).to(tl.int64)[None, :]
    middle, radius = bracket(total, facts + entry, tiles * TILE, hidden_facts + row, blocks * BLOCK)
    radius = tl.where(scale < 0, -radius, radius)

    real = tl.minimum(entry, vocab - 1)
    upper = to_logits(middle + radius, real, bias, scale, softcap)
    guess = to_logits(middle - radius * margin, real, bias, scale, softcap)
    if softcap is not None:  # the tanh is monotonic only to within its rounding
        upper += softcap * 2**-18
    # What is not finite bounds nothing.
    upper = nan_first(upper + (middle + radius) * 0.0)
    upper = penalized(upper, row, real, vocab, suppress, suppress_stride, seen, penalty)
    guess = penalized(guess, row, real, vocab, suppress, suppress_stride, seen, penalty)
    upper = tl.where(entry < vocab, upper, NOTHING)
    guess = tl.where((entry < vocab) & (guess > LOWEST) & (guess < -LOWEST), guess, LOWEST)
    # The best guess carries its lane in its last bits.
    guess = ((guess.to(tl.int32, bitcast=True) & -TILE) | lane).to(tl.float32, bitcast=True)
    tl.store(uppers + row * tiles * TILE + entry, upper, slot[None, :] < rows)
    tl.store(tops + slot * tiles + tile, tl.max(upper, 0), slot < rows)
    tl.store(likely + slot * tiles + tile, tl.max(guess, 0), slot < rows)


def screen(
    head: Head,
    packed: Codes,
    coded: Coded,
    penalties: Penalties,
    uppers: Tensor,
    tops: Tensor,
    likely: Tensor,
) -> None:
    (rows, tiles), blocks = tops.shape, len(coded.codes)
    warps, stages = SCREEN[coded.block]
    stage_bytes = PLANE.value * (packed.planes * TILE.value + 4 * coded.block * coded.depth)
    _screen[(tiles * blocks,)](
        *(
            packed.codes,
            packed.facts,
            coded.codes,
            coded.facts,
            rows,
            head.vocab,
            blocks,
            packed.codes.shape[1],
        ),
        *(min(1.0, _SIGMAS / head.dim**0.5), head.bias, head.scale, head.softcap, *penalties.arguments()),
        *(uppers, tops, likely),
        PLANES=packed.planes,
        BLOCK=coded.block,
        DEPTH=coded.depth,
        PTX=tiles_for(uppers.device).ptx,
        num_warps=warps,
        num_stages=tiles_for(uppers.device).stages(stage_bytes, stages),
    )
