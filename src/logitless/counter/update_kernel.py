"""The update of a whole stack in one launch.

A row stays in registers between its sums and its ticks, so codes and gradient are each read once. A thread
owns chunks of sixteen weights, which are three words of codes. The arithmetic is float32 throughout, which
has twice the throughput of the integer units.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from logitless.counter import codes, reference
from logitless.counter.codes import CHUNK, State
from logitless.counter.reference import Rule
from logitless.kernels.launch import kernel
from logitless.kernels.noise import scramble
from logitless.kernels.tiles import ceil_div, power_of_two, tiles_for

_MULTIPLIER = tl.constexpr(reference.MULTIPLIER)
_MIN_SCALE, _MAX_SCALE = tl.constexpr(codes.MIN_SCALE), tl.constexpr(codes.MAX_SCALE)
_AHEAD = 3 * 2**20  # weights; few rows fit in registers, so each asks the L2 cache for a later one
_WHOLE = tl.constexpr(1.5 * 2**23)  # adding it rounds a float32 to a whole number


@triton.jit
def _columns(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """The four columns of a matrix, which each thread already holds."""
    even, odd = tl.split(x.reshape(x.shape[0], 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _load_gradients(
    row: tl.tensor, first: tl.tensor, stride: tl.tensor, width: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The sixteen gradients from column `first` on, sixteen bytes a load."""
    WIDE: tl.constexpr = 4 if row.dtype.element_ty == tl.float32 else 8
    gradients = ()
    for start in tl.static_range(0, 16, WIDE):
        column = first[:, None] + start + tl.arange(0, WIDE)
        x = tl.load(row[:, None] + column.to(tl.int64) * stride, live[:, None] & (column < width), 0.0)
        if WIDE == 4:
            gradients += _columns(x)
        else:
            low, high = tl.split(x.reshape(x.shape[0], 2, 4).permute(0, 2, 1))
            gradients += _columns(low) + _columns(high)
    return gradients


@triton.jit
def _load_groups(words: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, ...]:
    """Three words as four groups of four codes. Bits past the 24th are left over."""
    a = tl.load(words, inside, 0).to(tl.uint32)
    b = tl.load(words + 1, inside, 0).to(tl.uint32)
    c = tl.load(words + 2, inside, 0).to(tl.uint32)
    return a, a >> 24 | b << 8, b >> 16 | c << 16, c >> 8


@triton.jit
def _store_groups(words: tl.tensor, groups: tl.tuple, inside: tl.tensor) -> None:
    tl.store(words, groups[0] | groups[1] << 24, inside)
    tl.store(words + 1, groups[1] >> 8 | groups[2] << 16, inside)
    tl.store(words + 2, groups[2] >> 16 | groups[3] << 8, inside)


@triton.jit
def _prefetch(pointer: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointer.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def _decode(
    group: tl.tensor, PLACE: tl.constexpr, TICKS: tl.constexpr, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A code's value and counter. It is masked where it lies, under an exponent that makes it whole."""
    SHIFT: tl.constexpr = 6 * (PLACE % 3)
    field = group >> 18 if PLACE == 3 else group
    mask, exponent = tl.full((), 63 << SHIFT, tl.uint32), tl.full((), 150 - SHIFT << 23, tl.uint32)
    if PTX:  # one instruction, where the compiler would spend two
        bits = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [field, mask, exponent], tl.uint32, True, 1
        )
    else:
        bits = field & mask | exponent
    centred = bits.to(tl.float32, bitcast=True) - (2.0 ** (23 - SHIFT) + 3 * TICKS - 2)
    value = centred * (1 / (2 * TICKS - 1)) + _WHOLE - _WHOLE
    return value, centred - value * (2 * TICKS - 1)


@triton.jit
def _encode(
    value: tl.tensor, exact: tl.tensor, bits: tl.tensor, TICKS: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Round the counter, carry and saturate. Gives the code less that of a zero weight."""
    # The draw stops a rounding short of one, so that a counter with no gradient never moves.
    rounded = tl.ceil(exact - bits.to(tl.float32) * (2.0**-32 - 2.0**-52))
    carry = rounded * (1.0001 / TICKS)  # so that a whole quotient is never just missed
    if PTX:
        carry = tl.inline_asm_elementwise("cvt.rzi.f32.f32 $0, $1;", "=f,f", [carry], tl.float32, True, 1)
    else:
        carry = tl.where(carry < 0, tl.ceil(carry), tl.floor(carry))
    # Codes rise with the counter, and past either end they saturate.
    centred = value * (2 * TICKS - 1) + rounded + carry * (TICKS - 1)
    return tl.minimum(tl.maximum(centred, 2.0 - 3 * TICKS), 3.0 * TICKS - 2)


@triton.jit
def _row_sums(x: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Each lane gets its row's sum."""
    return tl.sum(x.reshape(ROWS, LANES), 1, keep_dims=True).broadcast_to(ROWS, LANES).reshape(ROWS * LANES)


@kernel("skip", "has_skip", "lr_tensor", "has_lr_tensor", "rows", "ahead")
def _update(
    packed_codes: tl.tensor,
    scales: tl.tensor,
    moments: tl.tensor,
    steps: tl.tensor,
    stream: tl.tensor,
    gradient: tl.tensor,
    faults: tl.tensor,
    skip: tl.tensor,
    has_skip: tl.tensor,
    lr_tensor: tl.tensor,
    has_lr_tensor: tl.tensor,
    lr: tl.tensor,
    scale_rate: tl.tensor,
    beta: tl.tensor,
    share: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    rows: tl.tensor,
    ahead: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    TICKS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    PASSES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    thread = tl.arange(0, ROWS * LANES)
    row, lane = (tl.program_id(0) * ROWS + thread // LANES).to(tl.int64), thread % LANES
    words = packed_codes.to(tl.pointer_type(tl.int32))
    chunks, live = tl.cdiv(width, 16), row < rows
    own_words = words + (row * chunks + lane) * 3

    groups: tl.tuple = ()
    gradients: tl.tuple = ()
    for turn in tl.static_range(PASSES):
        chunk = turn * LANES + lane
        groups += _load_groups(own_words + 3 * LANES * turn, live & (chunk < chunks))
        gradients += _load_gradients(gradient + row * row_stride, 16 * chunk, column_stride, width, live)
    scale, moment = tl.load(scales + row, live, 1.0), tl.load(moments + row, live, 0.0)
    count = tl.load(steps + row, live, 0)
    lr = tl.load(lr_tensor, has_lr_tensor != 0, lr)
    live &= tl.load(skip, has_skip != 0, 0.0) == 0  # last, or every other load would wait for this one
    if PTX:
        later = tl.minimum(row + ahead, rows - 1)
        for turn in tl.static_range(PASSES):
            chunk = tl.minimum(turn * LANES + lane, chunks - 1)
            _prefetch(words + (later * chunks + chunk) * 3)
            _prefetch(gradient + later * row_stride + 16 * chunk.to(tl.int64) * column_stride)
    key = scramble(
        scramble(scramble(tl.load(stream).to(tl.uint32)) + row.to(tl.uint32)) + count.to(tl.uint32)
    )

    squares, along = tl.zeros_like(scale), tl.zeros_like(scale)
    for i in tl.static_range(16 * PASSES):
        g = gradients[i].to(tl.float32)
        squares += g * g
        along += g * _decode(groups[i // 4], i % 4, TICKS, PTX)[0]
    squares = _row_sums(squares, ROWS, LANES)
    moment = beta * moment + share * squares
    new_scale = scale - scale_rate * _row_sums(along, ROWS, LANES)
    new_scale = tl.minimum(tl.maximum(new_scale, _MIN_SCALE), _MAX_SCALE)
    rescale = tl.div_rn(scale, new_scale)  # exactly one where the scale stays
    age = decay * (count + 1).to(tl.float32)
    filled = tl.where(age < 0.03, age * (1 - age * (0.5 - age * (1 / 6))), 1 - tl.exp(-age))
    rate = lr * TICKS / (tl.maximum(tl.sqrt(moment / filled), eps) * new_scale)

    finite = moment < float("inf")
    tl.atomic_add(faults + tl.zeros_like(row), 1, live & ~finite & (lane == 0), sem="relaxed")
    live &= finite & (squares > 0)
    tl.store(scales + row, new_scale, live & (lane == 0))
    tl.store(moments + row, moment, live & (lane == 0))
    tl.store(steps + row, count + 1, live & (lane == 0))

    # A zero that the compiler cannot see makes it decode again, which frees half of the registers.
    zero = (count >> 31).to(tl.uint32) if PASSES > 2 else 0
    for turn in tl.static_range(PASSES):
        chunk = turn * LANES + lane
        written: tl.tuple = ()
        for j in tl.static_range(4):
            bits, packed = scramble(key + (4 * chunk + j).to(tl.uint32)), (3.0 * TICKS - 2) * 0o1010101
            for place in tl.static_range(4):
                value, counter = _decode(groups[4 * turn + j] + zero, place, TICKS, PTX)
                exact = counter * rescale - gradients[16 * turn + 4 * j + place].to(tl.float32) * rate
                packed += _encode(value, exact, bits, TICKS, PTX) * 64.0**place
                bits *= _MULTIPLIER
            written += (packed.to(tl.uint32),)
        _store_groups(own_words + 3 * LANES * turn, written, live & (chunk < chunks))


@cache
def _layout(width: int) -> dict[str, int]:
    """The fewest threads that hold a row in three chunks each, and as many rows as fill a warp."""
    chunks = ceil_div(width, CHUNK)
    lanes = min(power_of_two(max(ceil_div(chunks, 3), min(chunks, 8))), 512)
    threads = max(32, lanes)
    return {
        "ROWS": threads // lanes,
        "LANES": lanes,
        "PASSES": ceil_div(chunks, lanes),
        "num_warps": threads // 32,
    }


def update(state: State, gradient: Tensor, rule: Rule, skip: Tensor | None, faults: Tensor) -> None:
    gradient = gradient.flatten(0, -2)
    (rows, width), shape = gradient.shape, _layout(state.width)
    # An absent tensor is a flag and an unread pointer, so that the one build that was tested serves all.
    lr = (rule.lr.float(), 1, 0.0) if isinstance(rule.lr, Tensor) else (state.scale, 0, float(rule.lr))
    skipping = (state.scale, 0) if skip is None else (skip.float(), 1)
    _update[(ceil_div(rows, shape["ROWS"]),)](
        *(state.codes, state.scale, state.moment, state.steps, state.stream),
        *(gradient, faults, *skipping, *lr),
        *(rule.scale_lr / width**0.5, float(rule.beta), (1 - rule.beta) / width, float(rule.eps), rule.decay),
        *(rows, ceil_div(_AHEAD, width), width, *gradient.stride()),
        TICKS=state.ticks,
        PTX=tiles_for(gradient.device).ptx,
        **shape,
    )
