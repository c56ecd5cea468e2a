"""A screened draw's counters, by which its launches skip work without asking the host.

A head or a draw too flat for the screen would pay for it on every call, so each call tells the next how many
in a row have needed the whole head. The screen is then tried ever more rarely. No token depends on this.
"""

import triton
import triton.language as tl

LISTED = tl.constexpr(0)  # entries to rescore
WHOLE = tl.constexpr(1)  # 1 once the whole head must run
RESCORED = tl.constexpr(2)  # 1 once the list has been rescored
MISSES = tl.constexpr(3)
_LONGEST_REST = tl.constexpr(64)


@triton.jit
def resting(counters: tl.tensor) -> tl.tensor:
    """The screen runs after 1, 4 or 16 misses, and after each multiple of the longest rest."""
    misses = tl.load(counters + MISSES)
    return (misses != 1) & (misses != 4) & (misses != 16) & (misses % _LONGEST_REST != 0)
