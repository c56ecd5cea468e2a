"""Upper bounds on every logit, and a likely value for each tile's best, from the low-bit codes."""

import triton.language as tl
from torch import Tensor

from logitless.head import Head
from logitless.kernels.launch import kernel
from logitless.kernels.product import to_logits
from logitless.kernels.quantize import FINE
from logitless.kernels.softmax import LOWEST, NOTHING
from logitless.kernels.tiles import tiles_for
from logitless.sampling.draw_kernels import nan_first
from logitless.sampling.gumbel_kernels import TILE
from logitless.sampling.layout import Codes, block_for
from logitless.sampling.packed.codes import code_hidden
from logitless.sampling.packed.exact import penalized
from logitless.sampling.packed.product import coded_product, norms_of, radius_of, scales_of, with_lane
from logitless.sampling.packed.tally import resting
from logitless.sampling.penalties import Penalties

_SIGMAS = 4.0  # a likely value is this many typical errors below the coded one


@kernel("rows", "vocab", "suppress_stride")
def _screen(
    counters: tl.tensor,
    codes: tl.tensor,
    facts: tl.tensor,
    hidden_codes: tl.tensor,
    hidden_facts: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    channels: tl.tensor,
    rounding: tl.tensor,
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
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    if resting(counters):
        return
    tile, tiles = tl.program_id(0), tl.num_programs(0)
    coded_rows = tl.minimum(tl.arange(0, BLOCK * DEPTH), rows * DEPTH - 1)
    total = coded_product(codes, tile, hidden_codes, coded_rows, channels, BITS, PTX).to(tl.float32)
    if DEPTH == 2:
        coarse, fine = tl.split(tl.reshape(total, (TILE, BLOCK, 2)))
        total = coarse + fine * (1 / FINE)
    lane, slot = tl.arange(0, TILE)[:, None], tl.arange(0, BLOCK)
    entry, row = tile * TILE + lane, tl.minimum(slot, rows - 1).to(tl.int64)[None, :]
    padded = tiles * TILE
    step, shift = scales_of(facts + tile * TILE + tl.arange(0, TILE), padded)
    row_step, row_shift = scales_of(hidden_facts + tl.minimum(slot, rows - 1), rows)
    middle = total * step[:, None] * row_step[None, :] + shift[:, None] + row_shift[None, :]
    radius = radius_of(norms_of(facts + entry, padded), norms_of(hidden_facts + row, rows), rounding)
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
    tl.store(uppers + row * tiles * TILE + entry, upper, slot[None, :] < rows)
    tl.store(tops + slot * tiles + tile, tl.max(upper, 0), slot < rows)
    tl.store(likely + slot * tiles + tile, tl.max(with_lane(guess, lane), 0), slot < rows)


def screen(
    head: Head,
    packed: Codes,
    hidden: Tensor,
    penalties: Penalties,
    counters: Tensor,
    uppers: Tensor,
    tops: Tensor,
    likely: Tensor,
) -> None:
    (rows, tiles), shapes = tops.shape, tiles_for(hidden.device)
    block = block_for(rows)
    coded = code_hidden(hidden, packed, 2 if block <= 32 else 1)
    channels, stages = (256, 3 if block < 64 else 4) if packed.bits == 6 else (128, 4)  # of a step
    two_resident = {"maxnreg": 128} if shapes.ptx and penalties.seen is None else {}  # `seen` would spill
    _screen[(tiles,)](
        *(counters, packed.codes, packed.facts, coded.codes, coded.facts, rows, head.vocab, packed.channels),
        *(coded.rounding, min(1.0, _SIGMAS / head.dim**0.5), *head[1:4], *penalties.arguments()),
        *(uppers, tops, likely),
        BITS=packed.bits,
        BLOCK=block,
        DEPTH=coded.depth,
        PTX=shapes.ptx,
        num_warps=8,
        **two_resident,
        num_stages=shapes.stages(channels * (TILE.value * packed.bits // 8 + block * coded.depth), stages),
    )
