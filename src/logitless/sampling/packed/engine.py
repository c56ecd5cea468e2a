"""The launches of one draw from hidden states. None depends on a value, so a CUDA graph can hold them."""

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.replay import replayed
from logitless.kernels.tiles import ceil_div
from logitless.sampling.draw_kernels import Proof, finish, survey
from logitless.sampling.layout import Codes
from logitless.sampling.options import ARGMAX, SOME_MASSES, STATS, TILE, Options, Sampled
from logitless.sampling.packed.choice import choose
from logitless.sampling.packed.exact import exact_logits
from logitless.sampling.packed.screen import screen
from logitless.sampling.packed.tally import RESCORED, WHOLE
from logitless.sampling.penalties import Penalties
from logitless.sampling.settings import settle

_SPAN = 512  # rows whose logits are held at a time


def _tables(head: Head, hidden: Tensor) -> tuple[Tensor, Tensor]:
    tops = hidden.new_empty(len(hidden), ceil_div(head.vocab, TILE), dtype=torch.float32)
    return tops.new_empty(len(tops), tops.shape[1] * TILE), tops


def logits_of(head: Head, hidden: Tensor, penalties: Penalties) -> Tensor:
    logits, tops = _tables(head, hidden)
    exact_logits(head, hidden, penalties, logits, tops)
    return logits[:, : head.vocab]


@replayed
def draw_whole(options: Options, head: Head, hidden: Tensor, penalties: Penalties, needs: int) -> Sampled:
    """From the whole head, for a span of rows at a time."""
    settings = None if needs == ARGMAX else settle(options, len(hidden), head.vocab, hidden.device)
    tables, out = _tables(head, hidden[:_SPAN]), Sampled.unwritten(hidden, needs == STATS)
    for start in range(0, len(hidden), _SPAN):
        span = slice(start, start + _SPAN)
        rows, own = hidden[span], None if settings is None else settings[span]
        logits, tops = (table[: len(rows)] for table in tables)
        exact_logits(head, rows, penalties.of_rows(span), logits, tops)
        parts = survey(logits, own, True)[1] if needs >= SOME_MASSES else None
        finish(logits, own, tops, parts, Sampled._make(x if x is None else x[span] for x in out))
    return out


@replayed
def draw_screened(
    options: Options,
    head: Head,
    packed: Codes,
    hidden: Tensor,
    penalties: Penalties,
    needs: int,
    most_listed: int,
    counters: Tensor | None = None,
) -> Sampled:
    """For at most 64 rows, and no statistics. Top-p alone needs a `most_listed` below the vocabulary."""
    counters = torch.empty_like(packed.counters) if counters is None else counters
    settings = settle(options, len(hidden), head.vocab, hidden.device, copied=(packed.counters, counters))
    (logits, tops), out = _tables(head, hidden), Sampled.unwritten(hidden, False)
    floors, listed = torch.empty_like(tops), hidden.new_empty(2, head.vocab, dtype=torch.int64)
    whole, filters = counters[WHOLE.value :], None if needs == ARGMAX else settings
    screen(head, packed, hidden, penalties, counters, logits, tops, floors)
    choose(settings, logits, tops, floors, listed, counters)
    exact_logits(head, hidden, penalties, logits, tops, counters, listed=listed, most_listed=most_listed)
    finish(logits, filters, tops, None, out, Proof(floors, whole, counters[RESCORED.value :]))
    # A row that needs its whole mass lists every entry, and so is always served here.
    exact_logits(head, hidden, penalties, logits, tops, counters, next_counters=packed.counters)
    parts = survey(logits, settings, True)[1] if needs == SOME_MASSES else None
    return finish(logits, filters, tops, parts, out, Proof(floors, whole, whole))
