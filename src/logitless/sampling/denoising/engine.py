"""The launches of the denoising step, a canvas at a time. A CUDA graph can hold them."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.head import Head, aligned_spans, product32
from logitless.kernels.product import operand
from logitless.kernels.replay import replayed
from logitless.kernels.tiles import ROWS, ceil_div, tiles_for
from logitless.sampling.denoising.choice import Listed, choose
from logitless.sampling.denoising.exact import FACTS, add_listed_rows, close_rows, fold_cells, weigh_cells
from logitless.sampling.denoising.race import GROUP, race
from logitless.sampling.denoising.result import CANVAS, Denoised
from logitless.sampling.denoising.screen import Cells, screen
from logitless.sampling.layout import Codes
from logitless.sampling.options import COLDEST, TILE, Options
from logitless.sampling.packed.exact import describable
from logitless.sampling.settings import settle

SLICE = 65_536  # entries at a time


class _Canvas(NamedTuple):
    """Rows, and what their launches share."""

    hidden: Tensor
    settings: Tensor
    probabilities: Tensor  # [rows, slice], in memory that first holds the screen's rungs
    running: Tensor
    podium: Tensor


def denoise(
    head: Head, packed: Codes | None, hidden: Tensor, options: Options, length: Tensor | None = None
) -> Denoised:
    """`length`, an int32, receives the last screened canvas's number of exact entries."""
    rows, out = hidden.shape[0], Denoised.unwritten(hidden)
    settings = settle(options, rows, head.vocab, hidden.device, COLDEST)
    # The dense products are quicker on two canvases and half a slice.
    height, width = (2 * CANVAS, SLICE // 2) if packed is None and rows > CANVAS else (CANVAS, SLICE)
    for start in range(0, rows, height):
        own = [x if rows <= height else x[start : start + height] for x in (hidden, settings, *out)]
        if packed is None:
            _dense(Denoised(*own[2:]), head, own[0], own[1], width)
        else:
            _screened(Denoised(*own[2:]), head, packed, own[0], own[1], width, length)
    return out


def _canvas(hidden: Tensor, settings: Tensor, width: int, least_room: int = 0) -> _Canvas:
    rows = hidden.shape[0]
    room = hidden.new_empty(rows, max(width, least_room))
    probabilities = room if least_room <= width else room.view(-1)[: rows * width].view(rows, width)
    running, podium = settings.new_empty(rows, FACTS.value), hidden.new_empty(rows, dtype=torch.int64)
    return _Canvas(hidden, settings, probabilities, running, podium)


def _dense(out: Denoised, head: Head, hidden: Tensor, settings: Tensor, width: int) -> None:
    canvas, sums = _canvas(hidden, settings, width), None
    kind = hidden.device.type
    with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
        for first in range(0, head.vocab, width):
            _dense_slice(canvas, head, first, sums)
            for span in aligned_spans(min(width, head.vocab - first)):
                weight = head.weight[first + span.start : first + span.stop]
                sums = product32(canvas.probabilities[:, span], weight, sums)
    _close(out, canvas, head, None, sums, 1)


@replayed
def _dense_slice(canvas: _Canvas, head: Head, first: int, sums: Tensor | None) -> None:
    cells = _weigh(canvas, head, first, None, sums, None)
    tiles = ceil_div(min(head.vocab - first, canvas.probabilities.shape[1]), TILE)
    _race(canvas, head, cells, None, first, tiles)


@replayed
def _screened(
    out: Denoised,
    head: Head,
    packed: Codes,
    hidden: Tensor,
    settings: Tensor,
    width: int,
    length: Tensor | None,
) -> None:
    shapes, rows, tiles = tiles_for(hidden.device), len(hidden), ceil_div(head.vocab, TILE)
    canvas = _canvas(hidden, settings, width, tiles * TILE // 4)
    blocks, columns = ceil_div(rows, ROWS), ceil_div(head.dim, shapes.gather.cols)
    splits = max(1, shapes.multiprocessors // (blocks * columns))
    # The screen's results lie where the sums and the probabilities will.
    room = settings.new_empty(rows * max(splits * head.dim, 3 * tiles))
    screened = Cells(room[: 3 * rows * tiles].view(3, rows, tiles), canvas.probabilities.view(torch.int32))
    screen(head, packed, hidden, settings, screened)
    length = settings.new_empty(1, dtype=torch.int32) if length is None else length
    listed = choose(head, hidden, settings, screened, canvas.podium, length, CANVAS)
    _race(canvas, head, screened.facts, screened.rungs, 0, tiles)

    sums, cells = room[: rows * splits * head.dim].view(rows, -1), None
    for first in range(0, head.vocab, width):
        cells = _weigh(canvas, head, first, listed, sums, cells)
        add_listed_rows[(blocks, columns, splits)](
            *(canvas.probabilities, head.weight, listed.entries, length, first, rows, head.dim, sums),
            SLICE=width,
            **shapes.gather.options(),
        )
    _close(out, canvas, head, listed.entries, sums, splits)


def _weigh(
    canvas: _Canvas, head: Head, first: int, listed: Listed | None, sums: Tensor | None, cells: Tensor | None
) -> Tensor:
    """Fold a slice into the running results, and leave its probabilities. Gives its cells' facts."""
    hidden, settings, probabilities, running, podium = canvas
    shapes, (rows, width) = tiles_for(hidden.device), probabilities.shape
    tile, masses = shapes.weigh, probabilities.view(torch.bfloat16)
    cells = settings.new_empty(FACTS.value, rows, width // tile.cols) if cells is None else cells
    described = listed is None and describable(head, hidden)
    entries, log_weights, count = listed or (None, None, None)
    works = ceil_div(rows, ROWS) * ceil_div(min(width, head.vocab), tile.cols)
    weigh_cells[(shapes.programs(tile, works),)](
        *(operand(hidden, ROWS, tile.step, described), operand(head.weight, tile.cols, tile.step, described)),
        *(
            settings,
            rows,
            head.vocab,
            head.dim,
            *head[1:4],
            entries,
            log_weights,
            count,
            first,
            masses,
            cells,
        ),
        SLICE=width,
        DESCRIBED=described,
        PERSISTENT=described and tile.resident > 0,
        **tile.options(),
    )
    fold_cells[(rows,)](
        *(cells, settings, rows, head.vocab, count, first, masses, probabilities, running),
        *((running, 0) if sums is None else (sums, sums.shape[1])),
        podium,
        SLICE=width,
        COLS=tile.cols,
        PTX=shapes.ptx,
        num_warps=16,
    )
    return cells


def _race(canvas: _Canvas, head: Head, cells: Tensor, rungs: Tensor | None, first: int, tiles: int) -> None:
    hidden, settings, probabilities, running, podium = canvas
    shapes, rows, groups = tiles_for(hidden.device), len(hidden), ceil_div(tiles, GROUP.value)
    bounds = (None, probabilities, running) if rungs is None else (rungs, None, None)
    scratch = cells.new_empty(rows, groups, GROUP.value, dtype=torch.int32)
    race[(rows, groups)](
        *(cells, *bounds, first, tiles, settings, head.weight, hidden),
        *(rows, head.vocab, head.dim, *head[1:4], scratch, podium),
        SLICE=probabilities.shape[1],
        COLS=shapes.weigh.cols if rungs is None else TILE,
        PTX=shapes.ptx,
    )


def _close(
    out: Denoised, canvas: _Canvas, head: Head, entries: Tensor | None, sums: Tensor | None, splits: int
) -> None:
    close_rows[(canvas.hidden.shape[0], ceil_div(head.dim, 1024))](
        canvas.running, canvas.settings, canvas.podium, entries, sums, head.vocab, splits, head.dim, *out
    )
