"""Low-bit codes of a head and of hidden states, with the norms that bound what the codes lose.

With centres c and m, `h @ w = (h - m) @ (w - c) + (h - m) @ c + m @ w`. Only the first term is coded, after
a gain has moved spread between the two operands, channel by channel.
"""

from typing import NamedTuple

from torch import Tensor

from logitless.kernels.quantize import Frame, quantize
from logitless.sampling.layout import FACTS, Codes


class Coded(NamedTuple):
    """Hidden states as `[rows * depth, channels]` codes, and `[facts, rows]`."""

    codes: Tensor
    facts: Tensor
    depth: int  # codes a value: with a second, the hidden state's rounding hardly widens the bound
    rounding: float  # of float32 sums, the exact logit's included, as a share of the operands' sizes


def code_head(weight: Tensor, packed: Codes) -> None:
    centre, gain, hidden_centre, _ = packed.frame
    frame = Frame(centre, gain, hidden_centre, 0.0, 0.0, bounds=1.0)
    quantize(weight, None, range(len(weight)), frame, packed.codes, packed.facts, packed.bits)


def code_hidden(hidden: Tensor, packed: Codes, depth: int) -> Coded:
    (rows, dim), (head_centre, _, centre, gain) = hidden.shape, packed.frame
    # A tensor core may truncate each of its additions. The sums that take in the centre are trees.
    roundings, centre_roundings = dim * 1.125 + 128, dim / 16 + 128
    frame = Frame(centre, gain, head_centre, 1.0, 0.0, bounds=centre_roundings / roundings)
    codes, facts = packed.codes.new_empty(rows * depth, packed.channels), packed.facts.new_empty(FACTS, rows)
    quantize(hidden, None, range(rows), frame, codes, facts, 8 * depth)
    return Coded(codes, facts, depth, roundings * 2**-23)
