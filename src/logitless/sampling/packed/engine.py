"""The launches of one draw from hidden states. None depends on a value, so a CUDA graph can hold them."""

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.tiles import ceil_div
from logitless.sampling.draw_kernels import Proof, finish, survey
from logitless.sampling.layout import Codes, block_for
from logitless.sampling.options import TILE, Options, Sampled
from logitless.sampling.packed.choice import choose
from logitless.sampling.packed.codes import code_hidden
from logitless.sampling.packed.exact import exact_logits
from logitless.sampling.packed.screen import screen
from logitless.sampling.penalties import Penalties
from logitless.sampling.settings import settle

_MOST_SCREENED_ROWS = 64  # more rows share so few entries that the whole head is cheaper


def _tables(head: Head, hidden: Tensor) -> tuple[Tensor, Tensor]:
    rows, tiles = len(hidden), ceil_div(head.vocab, TILE)
    return hidden.new_empty(rows, tiles * TILE, dtype=torch.float32), hidden.new_empty(
        rows, tiles, dtype=torch.float32
    )


def logits_of(head: Head, hidden: Tensor, penalties: Penalties) -> Tensor:
    logits, tops = _tables(head, hidden)
    exact_logits(head, hidden, penalties, logits, tops)
    return logits[:, : head.vocab]


def draw(
    head: Head,
    packed: Codes | None,
    hidden: Tensor,
    penalties: Penalties,
    options: Options,
    stats: bool,
    counters: Tensor | None = None,
) -> Sampled:
    """`counters`, four int32, receive the number of entries rescored and whether the whole head ran."""
    rows = len(hidden)
    settings = settle(options, rows, head.vocab, hidden.device)
    (logits, tops), out = _tables(head, hidden), Sampled.unwritten(settings, stats)
    masses = stats or options.may_need_all_mass(head.vocab)
    by_row = isinstance(options.top_k, Tensor) or isinstance(options.top_p, Tensor)
    if packed is None or stats or rows > _MOST_SCREENED_ROWS or (masses and not by_row):
        exact_logits(head, hidden, penalties, logits, tops)
        return finish(logits, settings, *(survey(logits, settings, True) if masses else (tops, None)), out)

    block, floors = block_for(rows), torch.empty_like(tops)
    listed = hidden.new_empty(2, head.vocab, dtype=torch.int64)
    counters = listed.new_empty(4, dtype=torch.int32) if counters is None else counters
    proof = Proof(floors, counters[1:])
    coded = code_hidden(hidden, packed, block, 2 if block <= 32 else 1, counters)
    screen(head, packed, coded, penalties, logits, tops, floors)
    choose(settings, logits, tops, floors, listed, counters, block)
    exact_logits(head, hidden, penalties, logits, tops, counters, listed)
    finish(logits, settings, tops, survey(logits, settings, True)[1] if masses else None, out, proof)
    # These two return at once unless a row is undecided, which one that needs all the mass never is.
    exact_logits(head, hidden, penalties, logits, tops, proof.undecided)
    return finish(logits, settings, tops, None, out, proof)
