"""Upper bounds on every logit, and a likely value for each tile's best, from the low-bit codes."""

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
from logitless.sampling.packed.codes import ERROR, FINE, RAW, SIZE, Coded
from logitless.sampling.packed.exact import penalized
from logitless.sampling.packed.product import coded_product, coded_value, radius_of, stage_bytes, with_lane
from logitless.sampling.penalties import Penalties

_SIGMAS = 4.0  # a likely value is this many typical errors below the coded one


@kernel("rows", "vocab", "units", "suppress_stride")
def _screen(
    codes: tl.tensor,
    facts: tl.tensor,
    hidden_codes: tl.tensor,
    hidden_facts: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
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
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    tile, tiles = tl.program_id(0), tl.num_programs(0)
    total = coded_product(codes, tile, hidden_codes, 0, units, BITS, BLOCK * DEPTH, True, False, PTX)
    if DEPTH == 2:
        coarse, fine = tl.split(tl.reshape(total, (TILE, BLOCK, 2)))
        total = coarse + fine * (1 / FINE)
    lane, slot = tl.arange(0, TILE)[:, None], tl.arange(0, BLOCK)
    entry, row = tile * TILE + lane, tl.minimum(slot, rows - 1).to(tl.int64)[None, :]
    own, padded = facts + entry, tiles * TILE
    middle = coded_value(
        total,
        facts + tile * TILE + tl.arange(0, TILE),
        padded,
        hidden_facts + tl.minimum(slot, rows - 1),
        BLOCK,
    )
    error, size, raw = (
        tl.load(own + padded * ERROR),
        tl.load(own + padded * SIZE),
        tl.load(own + padded * RAW),
    )
    radius = radius_of(error, size, raw, hidden_facts + row, BLOCK)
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
    coded: Coded,
    penalties: Penalties,
    uppers: Tensor,
    tops: Tensor,
    likely: Tensor,
) -> None:
    rows, tiles = tops.shape
    stages = 3 if packed.bits == 6 and coded.block < 64 else 4
    _screen[(tiles,)](
        *(
            packed.codes,
            packed.facts,
            coded.codes,
            coded.facts,
            rows,
            head.vocab,
            packed.codes.shape[1],
        ),
        *(min(1.0, _SIGMAS / head.dim**0.5), head.bias, head.scale, head.softcap, *penalties.arguments()),
        *(uppers, tops, likely),
        BITS=packed.bits,
        BLOCK=coded.block,
        DEPTH=coded.depth,
        PTX=tiles_for(uppers.device).ptx,
        num_warps=8,
        num_stages=tiles_for(uppers.device).stages(stage_bytes(packed, coded.block * coded.depth), stages),
    )
