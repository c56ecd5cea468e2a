"""How wide a packed head's copy should be. Counts decide, never a clock."""

import torch
from torch import Tensor

from logitless.head import Head
from logitless.kernels.tiles import power_of_two
from logitless.sampling import layout
from logitless.sampling.selftest import weight_obstacle

_LEAST_WORTH_PACKING = 2**27  # bytes; a smaller head is read in less time than the screen's launches take
_MANY_ROWS = 32
_MOST_SCREENED_ROWS = 64  # more rows share so few entries that the whole head is cheaper
_TRIED_ROWS = 64
_USUAL_TOP_K = 50
_RADIUS = {6: 0.04, 8: 0.01}  # typical, as a share of the product of the operands' norms
_MANY_ROWS_RADIUS = 0.01  # more, as many rows get one code a value
_RESCORING = 1.4  # an entry's cost when it is rescored, against its share of a full pass
_MOST_SPENT = 0.8  # on a screen, as a share of a full pass
_LAUNCH_BYTES = 5e7  # what could be read in the time of the screen's small launches
_CELL_BYTES = 12  # moved for each row and entry


def default_bits(weight: Tensor, bits: int | None, rows: int = 1) -> int:
    if bits not in (None, 6, 8, 16):
        raise ValueError(f"bits must be 6, 8, 16 or None, not {bits!r}")
    if weight_obstacle(weight):
        return 16
    return bits or (16 if weight.nbytes < _LEAST_WORTH_PACKING else 6 if rows <= _MANY_ROWS else 8)


def cheapest_bits(head: Head, like: Tensor, rows: int) -> int:
    """The width that reads least for `rows` of these hidden states at a time, with the usual top-k."""
    centre, gain, hidden_centre, hidden_gain = layout.frame_for(head.weight, like)
    tried = like[torch.linspace(0, len(like) - 1, _TRIED_ROWS, device=like.device).long()]
    with torch.autocast(like.device.type, enabled=False):
        products = head._replace(scale=1.0, softcap=None).logits(tried) * (-1 if head.scale < 0 else 1)
    stride = layout.survey_stride(head.weight)
    gaps = products.topk(min(_USUAL_TOP_K, head.vocab)).values[:, -1:] - products[:, ::stride]
    norms = ((tried - hidden_centre) * hidden_gain).norm(dim=1)[:, None]
    gaps /= norms * ((head.weight[::stride] - centre) * gain).norm(dim=1)
    together = power_of_two(min(rows, _TRIED_ROWS))
    nearest = gaps.view(together, _TRIED_ROWS // together, -1).amin(0)
    nearest -= _MANY_ROWS_RADIUS * (rows > _MANY_ROWS)
    overhead = _overhead(head, together)
    spared = torch.stack([(nearest > radius).float().mean() for radius in _RADIUS.values()])
    shares = (1 - spared ** max(1, rows / _TRIED_ROWS)).tolist()
    costs = {
        bits: bits / 16 + _RESCORING * share + overhead for bits, share in zip(_RADIUS, shares, strict=True)
    }
    return min((cost, bits) for bits, cost in (costs | {16: 1.0}).items())[1]


def most_listed(head: Head, bits: int, rows: int, frugal: bool) -> int:
    """How many entries a screened draw may rescore before the whole head is cheaper; 0 for no screen.

    A `frugal` one also counts what the screen itself has cost.
    """
    if rows > _MOST_SCREENED_ROWS:
        return 0
    spent = bits / 16 + _overhead(head, rows) if frugal else 0
    return int(head.vocab * (1 - spent) / _RESCORING) if spent < _MOST_SPENT else 0


def _overhead(head: Head, rows: int) -> float:
    """The screen's other costs, as a share of a full pass."""
    return (_LAUNCH_BYTES + _CELL_BYTES * rows * head.vocab) / head.weight.nbytes
