"""The launches of the denoising step, a canvas at a time. A CUDA graph can hold them."""

from functools import partial

import torch
from torch import Tensor

from logitless.head import Head, product32
from logitless.kernels.product import operand
from logitless.kernels.tiles import ROWS, ceil_div, round_up, tiles_for
from logitless.sampling.denoising.choice import Listed, choose
from logitless.sampling.denoising.exact import FACTS, add_listed_rows, close_rows, fold_cells, weigh_cells
from logitless.sampling.denoising.race import GROUP, race
from logitless.sampling.denoising.result import Denoised
from logitless.sampling.denoising.screen import screen
from logitless.sampling.layout import Codes
from logitless.sampling.options import COLDEST, TILE, Options
from logitless.sampling.settings import settle

CANVAS = 256  # rows at a time: enough for the products to outlast reading the head
SLICE = 65_536  # entries at a time


def denoise(
    head: Head, packed: Codes | None, hidden: Tensor, options: Options, counts: list[Tensor] | None = None
) -> Denoised:
    """`counts` receives each screened canvas's number of exact entries."""
    settings, out = (
        settle(options, len(hidden), head.vocab, hidden.device, COLDEST),
        Denoised.unwritten(hidden),
    )
    for start in range(0, len(hidden), CANVAS):
        own = [x if len(x) <= CANVAS else x[start : start + CANVAS] for x in (hidden, settings, *out)]
        canvas = _Canvas(head, own[0], own[1])
        listed = None if packed is None else canvas.screen(packed)
        canvas.finish(listed, Denoised(*own[2:]))
        if counts is not None and listed is not None:
            counts.append(listed.length)
        del canvas
    return out


class _Canvas:
    def __init__(self, head: Head, hidden: Tensor, settings: Tensor) -> None:
        self.head, self.hidden, self.settings = head, hidden, settings
        self.rows, self.shapes = len(hidden), tiles_for(hidden.device)
        # The screen's rungs and then each slice's probabilities take turns in one buffer.
        self.room = hidden.new_empty(self.rows * max(SLICE, round_up(head.vocab, TILE) // 4))
        self.podium = hidden.new_empty(self.rows, dtype=torch.int64)

    def screen(self, packed: Codes) -> Listed:
        cells = screen(self.head, packed, self.hidden, self.settings, self.room)
        listed = choose(self.head, self.hidden, self.settings, cells, self.podium, CANVAS)
        self._race(cells.facts, cells.rungs, None, None, 0, len(packed.codes), TILE)
        return listed

    def finish(self, listed: Listed | None, out: Denoised) -> None:
        head, rows, dim, shapes, new = (
            self.head,
            self.rows,
            self.head.dim,
            self.shapes,
            self.settings.new_empty,
        )
        tile, add = shapes.weigh, shapes.gather
        blocks, columns = ceil_div(rows, ROWS), ceil_div(dim, add.cols)
        splits = 1 if listed is None else max(1, shapes.multiprocessors // (blocks * columns))
        probabilities = self.room[: rows * SLICE].view(rows, SLICE)
        masses = probabilities.view(torch.bfloat16)
        cells, running = new(FACTS.value, rows, SLICE // tile.cols), new(rows, FACTS.value)
        sums = None if listed is None else new(rows, splits * dim)
        aligned = (dim * 2 | self.hidden.data_ptr() | head.weight.data_ptr()) % 16 == 0
        described = shapes.copy_engine and listed is None and aligned
        entries, log_weights, count = listed or (None, None, None)
        weigh = partial(
            weigh_cells[(shapes.programs(tile, blocks * ceil_div(min(SLICE, head.vocab), tile.cols)),)],
            operand(self.hidden, ROWS, tile.step, described),
            operand(head.weight, tile.cols, tile.step, described),
            *(self.settings, rows, head.vocab, dim, *head[1:4], entries, log_weights, count),
            SLICE=SLICE,
            DESCRIBED=described,
            PERSISTENT=described and tile.resident > 0,
            **tile.options(),
        )
        for first in range(0, head.vocab, SLICE):
            weigh(first, masses, cells)
            fold_cells[(rows,)](
                *(cells, self.settings, rows, head.vocab, count, first, masses, probabilities, running),
                *(running if sums is None else sums, splits * dim, self.podium),
                SLICE=SLICE,
                COLS=tile.cols,
                PTX=shapes.ptx,
                num_warps=16,
            )
            if listed is None:
                weight = head.weight[first : first + SLICE]
                self._race(cells, None, probabilities, running, first, ceil_div(len(weight), TILE), tile.cols)
                sums = product32(probabilities[:, : len(weight)], weight, sums)
            else:
                add_listed_rows[(blocks, columns, splits)](
                    *(probabilities, head.weight, entries, count, first, rows, dim, sums),
                    SLICE=SLICE,
                    **add.options(),
                )
        close_rows[(rows, ceil_div(dim, 1024))](
            running, self.settings, self.podium, entries, sums, head.vocab, splits, dim, *out
        )

    def _race(
        self,
        cells: Tensor,
        rungs: Tensor | None,
        probabilities: Tensor | None,
        running: Tensor | None,
        first: int,
        tiles: int,
        cols: int,
    ) -> None:
        head, groups = self.head, ceil_div(tiles, GROUP.value)
        scratch = cells.new_empty(self.rows, groups, GROUP.value, dtype=torch.int32)
        race[(self.rows, groups)](
            *(cells, rungs, probabilities, running, first, tiles, self.settings, head.weight, self.hidden),
            *(self.rows, head.vocab, head.dim, *head[1:4], scratch, self.podium),
            SLICE=SLICE,
            COLS=cols,
            PTX=self.shapes.ptx,
        )
