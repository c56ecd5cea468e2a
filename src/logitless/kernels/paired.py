"""Hopper's sweep over int8 tile products, in Gluon: two groups of warps take neighbouring tiles.

Triton waits for each int8 step before it starts the next, and a lone tile's operands outrun the L2 cache.
Here steps overlap, and a pair shares its left operand.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from logitless.kernels.launch import Kernel
from logitless.kernels.product import ROWS, tile_at

_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Triton 3.6 has the second
_STEP = 128
_STAGES = gl.constexpr(4)
_CODES = gl.NVMMASharedLayout.get_default_for([ROWS.value, _STEP], gl.int8)
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_COLUMNS = gl.constexpr(gl.BlockedLayout([32, 1], [1, 32], [1, 4], [1, 0]))  # one for each thread


def in_gluon(kernel: Kernel) -> Kernel:
    """A kernel's source once more, compiled so that it may call `paired_sweep`."""
    return Kernel(gluon.jit(kernel.function.fn))


def paired_operand(codes: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(codes, [ROWS.value, _STEP], _CODES)


@gluon.jit
def _corner(
    source: tma.tensor_descriptor, tile: gl.tensor, step: gl.tensor, steps: gl.tensor
) -> list[gl.tensor]:
    """A tile's steps lie across its rows or, in a matrix one step wide, below one another."""
    stacked = source.shape[1] == source.block_shape[1]
    return [
        gl.where(stacked, tile * steps + step, tile) * ROWS,
        gl.where(stacked, 0, step * source.block_shape[1]),
    ]


@gluon.jit
def _feed(a: tma.tensor_descriptor, b: tma.tensor_descriptor, ring: gl.tuple, extent: gl.tuple) -> None:
    blocks, full, free = ring
    row_tiles, pairs, steps, band = extent
    turn = 0
    for work in range(gl.program_id(0), row_tiles * pairs, gl.num_programs(0)):
        tile, pair = tile_at(work, row_tiles, pairs, band)
        for step in range(steps):
            stage = turn % _STAGES
            mbarrier.wait(free.index(stage), (turn // _STAGES + 1) & 1)
            mbarrier.expect(full.index(stage), 3 * a.block_type.nbytes)
            _load(a, _corner(a, tile, step, steps), full.index(stage), blocks.index(3 * stage))
            for side in gl.static_range(2):
                corner, block = _corner(b, 2 * pair + side, step, steps), blocks.index(3 * stage + 1 + side)
                _load(b, corner, full.index(stage), block)
            turn += 1


@gluon.jit
def _multiply(
    ring: gl.tuple,
    extent: gl.tuple,
    BEFORE: gl.constexpr,
    AFTER: gl.constexpr,
    context: gl.tuple,
    SIDE: gl.constexpr,
) -> None:
    blocks, full, free = ring
    row_tiles, pairs, steps, band = extent
    turn = 0
    for work in range(gl.program_id(0), row_tiles * pairs, gl.num_programs(0)):
        tile, pair = tile_at(work, row_tiles, pairs, band)
        rows = gl.arange(0, ROWS, gl.SliceLayout(1, _SUMS))
        cols = gl.arange(0, ROWS, gl.SliceLayout(0, _COLUMNS))
        prepared = BEFORE(tile, 2 * pair + SIDE, rows, cols, context)
        total = hopper.warpgroup_mma_init(gl.zeros((ROWS, ROWS), gl.int32, _SUMS))
        for step in range(steps):
            stage = turn % _STAGES
            mbarrier.wait(full.index(stage), turn // _STAGES & 1)
            left, right = blocks.index(3 * stage), blocks.index(3 * stage + 1 + SIDE).permute((1, 0))
            total = hopper.warpgroup_mma(left, right, total, is_async=True)
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (total,)))
            mbarrier.arrive(free.index((turn + _STAGES - 1) % _STAGES), pred=step > 0)
            turn += 1
        sums = hopper.warpgroup_mma_wait(0, (total,))
        mbarrier.arrive(free.index((turn - 1) % _STAGES))
        AFTER(sums, prepared, tile, 2 * pair + SIDE, rows, cols, context)


@gluon.jit
def paired_sweep(
    a: tma.tensor_descriptor,
    row_tiles: gl.tensor,
    b: tma.tensor_descriptor,
    col_tiles: gl.tensor,
    dim: gl.tensor,
    STEP: gl.constexpr,
    BAND: gl.constexpr,
    BEFORE: gl.constexpr,
    AFTER: gl.constexpr,
    context: gl.tuple,
) -> None:
    """Call `AFTER(sums, BEFORE(*place), *place)` for each square tile of `a @ b.T`.

    A place is the row tile, the column tile, the rows and columns within it, and the `context`. There must
    be an even number of column tiles, and at most one program a multiprocessor, of four warps.
    """
    gl.static_assert(a.block_shape[1] == STEP)
    extent = row_tiles, col_tiles // 2, gl.cdiv(dim, STEP), BAND
    # Each stage has the left block and both right ones, and barriers for being full and being free.
    blocks = gl.allocate_shared_memory(gl.int8, [3 * _STAGES, ROWS, STEP], a.layout)
    full = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    ring = blocks, full, free
    gl.warp_specialize(
        [
            (_multiply, (ring, extent, BEFORE, AFTER, context, 0)),
            (_multiply, (ring, extent, BEFORE, AFTER, context, 1)),
            (_feed, (a, b, ring, extent)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def as_row(by_column: gl.tensor) -> gl.tensor:
    """A vector laid out like a place's columns, ready to broadcast over a tile."""
    return gl.convert_layout(by_column, gl.SliceLayout(0, _SUMS))[None, :]


@gluon.jit
def rough_column_sums(tile: gl.tensor) -> gl.tensor:
    """Within 0.4%. Passing through shared memory takes a fraction of the instructions that shuffles do."""
    # A thread holds the rows 8 and 64 apart.
    own = gl.sum(gl.sum(gl.reshape(tile, (2, 4, 2, 8, ROWS)), 2), 0)
    gathered = gl.convert_layout(gl.reshape(own, (32, ROWS)).to(gl.bfloat16), _COLUMNS)
    return gl.sum(gathered.to(gl.float32), 0)
