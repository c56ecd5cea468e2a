"""The launches of the denoising step, a canvas at a time. A CUDA graph can hold them."""

import torch
from torch import Tensor

from logitless.head import Head, product32
from logitless.kernels.product import operand
from logitless.kernels.tiles import ROWS, ceil_div, round_up, tiles_for
from logitless.sampling.denoising.choice import Listed, choose
from logitless.sampling.denoising.exact import FACTS, LIFT, add_listed_rows, fold_cells, weigh_cells
from logitless.sampling.denoising.result import Denoised
from logitless.sampling.denoising.screen import screen
from logitless.sampling.layout import Codes
from logitless.sampling.options import TILE, Options
from logitless.sampling.packed.codes import code_hidden
from logitless.sampling.settings import settle

CANVAS = 256  # rows at a time: enough for the products to outlast reading the head
CELLS = 512  # tiles in a slice
WEIGH = {"STEP": 64, "num_warps": 8, "num_stages": 4}
WEIGH_LISTED = {"STEP": 64, "num_warps": 8, "num_stages": 4}
ADD = {"COLS": 256, "STEP": 64, "num_warps": 8, "num_stages": 3}


def denoise(
    head: Head, packed: Codes | None, hidden: Tensor, options: Options, counts: list[Tensor] | None = None
) -> Denoised:
    """`counts` receives each screened canvas's number of exact entries."""
    settings, out = settle(options, len(hidden), head.vocab, hidden.device), Denoised.unwritten(hidden)
    for start in range(0, len(hidden), CANVAS):
        own_hidden, own_settings, *own = (x[start : start + CANVAS] for x in (hidden, settings, *out))
        # The screen's rungs and then each slice's probabilities take turns in one buffer.
        room = hidden.new_empty(len(own_hidden), max(CELLS * TILE, round_up(head.vocab, TILE) // 4))
        listed = None
        if packed is not None:
            coded = code_hidden(own_hidden, packed, TILE, 1)
            listed = choose(
                head, own_hidden, own_settings, screen(head, packed, coded, own_settings, room), CANVAS
            )
            if counts is not None:
                counts.append(listed.count)
        _finish(head, own_hidden, own_settings, listed, room, Denoised(*own))
        del room, listed
    return out


def _finish(
    head: Head, hidden: Tensor, settings: Tensor, listed: Listed | None, room: Tensor, out: Denoised
) -> None:
    (rows, dim), shapes, span = hidden.shape, tiles_for(hidden.device), CELLS * TILE
    blocks, columns = ceil_div(rows, ROWS), ceil_div(dim, ADD["COLS"])
    splits = 1 if listed is None else max(1, shapes.multiprocessors // (blocks * columns))
    probabilities = room.view(-1)[: rows * span].view(rows, span)
    masses = probabilities.view(torch.bfloat16)
    cells, running = settings.new_empty(FACTS, rows, CELLS), settings.new_empty(rows, 8)
    sums = None if listed is None else settings.new_empty(rows, splits * dim)
    weigh = WEIGH if listed is None else WEIGH_LISTED
    aligned = (dim * 2 | hidden.data_ptr() | head.weight.data_ptr()) % 16 == 0
    described = shapes.copy_engine and listed is None and aligned
    operands = [operand(x, ROWS, weigh["STEP"], described) for x in (hidden, head.weight)]
    entries, log_weights, count = listed or (None, None, None)
    for first in range(0, head.vocab, span):
        width = min(span, head.vocab - first)
        weigh_cells[(ceil_div(width, TILE) * blocks,)](
            *(
                *operands,
                settings,
                rows,
                head.vocab,
                dim,
                *head[1:4],
                entries,
                log_weights,
                count,
                first,
                masses,
                cells,
            ),
            CELLS=CELLS,
            DESCRIBED=described,
            PTX=shapes.ptx,
            **weigh | {"num_stages": shapes.stages(4 * TILE * weigh["STEP"], weigh["num_stages"])},
        )
        fold_cells[(rows,)](
            *(cells, settings, rows, head.vocab, count, first, masses, probabilities, running),
            *(running if sums is None else sums, splits * dim, *out[:3]),
            CELLS=CELLS,
            HEIGHT=128,
            num_warps=16,
        )
        if listed is None:
            sums = product32(probabilities[:, :width], head.weight[first : first + width], sums)
        else:
            add_listed_rows[(blocks, columns, splits)](
                *(probabilities, head.weight, entries, count, first, rows, dim, sums),
                CELLS=CELLS,
                # The list is a load behind a load, so a buffer takes two stages.
                **ADD
                | {
                    "num_stages": 1
                    + 2 * shapes.stages(2 * ADD["STEP"] * (ROWS + ADD["COLS"]), ADD["num_stages"])
                },
            )
    assert sums is not None
    torch.mul(
        sums if splits == 1 else sums.view(rows, splits, dim).sum(1), 1 / LIFT.value, out=out.soft_embeddings
    )
