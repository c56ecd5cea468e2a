"""Hopper's sweep over int8 tile products, in Gluon: two groups of warps take neighbouring tiles.

Triton waits for each int8 step before it starts the next, and a lone tile's operands outrun the L2 cache.
Here steps overlap, and a pair shares its left operand. The second group runs a few steps behind the
first, so that each one's epilogue falls under the other's products.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from logitless.kernels.launch import Kernel
from logitless.kernels.product import ROWS, tile_at

_STEP = 128
_LEFT_STAGES, _RIGHT_STAGES = gl.constexpr(7), gl.constexpr(3)
_LAG = gl.constexpr(4)  # at most the left stages less two, or the groups would wait for each other
_LEFT = gl.constexpr(-1)  # a side, beside the groups 0 and 1
_CODES = gl.NVMMASharedLayout.get_default_for([ROWS.value, _STEP], gl.int8)
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_COLUMNS = gl.constexpr(gl.BlockedLayout([32, 1], [1, 32], [1, 4], [1, 0]))  # one for each thread


def in_gluon(kernel: Kernel) -> Kernel:
    """A kernel's source once more, compiled so that it may call `paired_sweep`."""
    return Kernel(gluon.jit(kernel.function.fn))


def paired_operand(codes: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(codes, [ROWS.value, _STEP], _CODES)


@gluon.jit
def _ring(
    source: tma.tensor_descriptor, STAGES: gl.constexpr, READERS: gl.constexpr
) -> tuple[gl.shared_memory_descriptor, ...]:
    """Blocks in shared memory, each with a barrier for being full and one for being free."""
    blocks = gl.allocate_shared_memory(gl.int8, [STAGES, ROWS, source.block_shape[1]], source.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=READERS)
    return blocks, full, free


@gluon.jit
def _feed(source: tma.tensor_descriptor, ring: gl.tuple, extent: gl.tuple, SIDE: gl.constexpr) -> None:
    blocks, full, free = ring
    row_tiles, pairs, steps, band = extent
    turn = 0
    for work in range(gl.program_id(0), row_tiles * pairs, gl.num_programs(0)):
        tile, pair = tile_at(work, row_tiles, pairs, band)
        if SIDE != _LEFT:
            tile = pair * 2 + SIDE
        for step in range(steps):
            stage, corner = turn % blocks.shape[0], [tile * ROWS, step * blocks.shape[2]]
            mbarrier.wait(free.index(stage), (turn // blocks.shape[0] + 1) & 1)
            mbarrier.expect(full.index(stage), source.block_type.nbytes)
            tma.async_copy_global_to_shared(source, corner, full.index(stage), blocks.index(stage))
            turn += 1


@gluon.jit
def _take(ring: gl.tuple, turn: gl.tensor) -> gl.shared_memory_descriptor:
    blocks, full, _ = ring
    mbarrier.wait(full.index(turn % blocks.shape[0]), turn // blocks.shape[0] & 1)
    return blocks.index(turn % blocks.shape[0])


@gluon.jit
def _release(left: gl.tuple, right: gl.tuple, turn: gl.tensor, due: gl.tensor) -> None:
    mbarrier.arrive(left[2].index((turn + _LEFT_STAGES) % _LEFT_STAGES), pred=due)
    mbarrier.arrive(right[2].index((turn + _RIGHT_STAGES) % _RIGHT_STAGES), pred=due)


@gluon.jit
def _multiply(
    left: gl.tuple,
    right: gl.tuple,
    extent: gl.tuple,
    BEFORE: gl.constexpr,
    AFTER: gl.constexpr,
    context: gl.tuple,
    SIDE: gl.constexpr,
) -> None:
    row_tiles, pairs, steps, band = extent
    turn, turns = 0, gl.cdiv(row_tiles * pairs - gl.program_id(0), gl.num_programs(0)) * steps
    for work in range(gl.program_id(0), row_tiles * pairs, gl.num_programs(0)):
        tile, pair = tile_at(work, row_tiles, pairs, band)
        rows = gl.arange(0, ROWS, gl.SliceLayout(1, _SUMS))
        cols = gl.arange(0, ROWS, gl.SliceLayout(0, _COLUMNS))
        prepared = BEFORE(tile, pair * 2 + SIDE, rows, cols, context)
        total = hopper.warpgroup_mma_init(gl.zeros((ROWS, ROWS), gl.int32, _SUMS))
        for step in range(steps):
            if SIDE == 1:
                _take(left, gl.minimum(turn + _LAG, turns - 1))
            a, b = _take(left, turn), _take(right, turn).permute((1, 0))
            total = hopper.warpgroup_mma(a, b, total, is_async=True)
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (total,)))
            _release(left, right, turn - 1, step > 0)
            turn += 1
        sums = hopper.warpgroup_mma_wait(0, (total,))
        _release(left, right, turn - 1, True)
        AFTER(sums, prepared, tile, pair * 2 + SIDE, rows, cols, context)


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
    left, first, second = _ring(a, _LEFT_STAGES, 2), _ring(b, _RIGHT_STAGES, 1), _ring(b, _RIGHT_STAGES, 1)
    gl.warp_specialize(
        [
            (_multiply, (left, first, extent, BEFORE, AFTER, context, 0)),
            (_multiply, (left, second, extent, BEFORE, AFTER, context, 1)),
            (_feed, (a, left, extent, _LEFT)),
            (_feed, (b, first, extent, 0)),
            (_feed, (b, second, extent, 1)),
        ],
        [4, 1, 1, 1],
        [232, 40, 40, 40],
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
