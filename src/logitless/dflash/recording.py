"""Writing a reference kit, from unquantized weights on the portable path."""

import statistics
from pathlib import Path

import torch
from torch import Tensor

from logitless.dflash.choice import Chooser
from logitless.dflash.context import Context, PortableContext
from logitless.dflash.drafter import Drafter
from logitless.dflash.kit import Kit, Window, write_window
from logitless.dflash.target import Model, Texts
from logitless.files import writing_folder

_STORED_ANCHORS, _STORED_ROWS, _SPACING = 8, 64, 12


def drafted(context: Context, chooser: Chooser, ids: Tensor, starts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, chosen tokens and plain tokens of the block after each start, one round at a time."""
    rounds = []
    for length in (starts + 1).split(1):
        rows = context.block(ids[length], length)
        candidates = chooser.candidates(rows)
        chosen = chooser.walk(rows, ids[length], candidates).tokens
        rounds.append((rows.clone(), chosen, candidates.tokens[..., 0]))
    rows, chosen, plain = map(torch.cat, zip(*rounds, strict=True))
    return rows, chosen, plain


@torch.no_grad()
def record_kit(folder: Path, drafter: Drafter, model: Model, texts: Texts) -> Kit:
    if drafter.fc.bits:
        raise ValueError(f"{drafter.source} is packed, and a kit is made from unquantized weights")
    drafter, config, width = drafter.beside(model.target), drafter.config, texts.tokens.shape[1]
    owns = [model.greedy_tokens(ids[None])[0] for ids in texts.tokens]
    starts = [_starts(*text) for text in zip(texts.tokens, owns, texts.lengths.tolist(), strict=True)]
    if not (counts := [len(found) for found in starts if len(found)]):
        raise ValueError("the target ends these texts before any anchor: give other text, or longer windows")
    # Every window stores as many anchors' rows, so one that ends unusually early is left out.
    least = statistics.median(counts) / 2
    stored = min(_STORED_ANCHORS, *(count for count in counts if count >= least))
    numbers = [number for number, found in enumerate(starts) if len(found) >= stored]
    with writing_folder(folder) as draft:
        kit = Kit(
            folder=draft,
            windows=numbers,
            window=width,
            hidden=config.hidden_size,
            block=config.block_size,
            layers=list(config.target_layer_ids),
            starts=stored,
            rows=min(_STORED_ROWS, width),
            length={str(number): int(texts.lengths[number]) for number in numbers},
            target_fingerprint=model.target.fingerprint(),
        )
        for n in numbers:
            write_window(draft, n, _window(kit, drafter, model, texts.tokens[n], owns[n], starts[n]))
        kit.write_index()
    return kit._replace(folder=folder)


def _starts(ids: Tensor, own: Tensor, length: int) -> Tensor:
    spaced = [*range(0, length - 1, _SPACING), *range(_SPACING // 2, length - 1, _SPACING)]
    starts = ids.new_tensor(spaced)
    return starts[ids[starts + 1] == own[starts]]


def _window(kit: Kit, drafter: Drafter, model: Model, ids: Tensor, own: Tensor, starts: Tensor) -> Window:
    taps = model.taps(ids[None], kit.layers).half()
    if not taps.isfinite().all():
        raise ValueError("the target's layer outputs do not fit float16, in which a kit stores them")
    context = PortableContext(drafter, model.target.embedding, 1, kit.window)
    context.add(taps, ids.new_zeros(1))
    rows, chosen, plain = drafted(context, Chooser(drafter, model.target, portable=True), ids, starts)
    if not rows.isfinite().all():
        raise ValueError(f"{drafter.source} gives NaN or infinity, so it cannot be a reference")
    return Window(
        taps=taps[0].unflatten(1, (len(kit.layers), -1)).transpose(0, 1),
        ids=ids,
        own=own,
        starts=starts,
        hidden=rows[: kit.starts],
        drafts=chosen,
        plain=plain,
        key0=context.keys[0][0, :, : kit.rows],
        value0=context.values[0][0, :, : kit.rows],
        target=drafter.features(taps)[0, : kit.rows],
    )
