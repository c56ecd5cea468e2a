"""Starting a kernel while earlier ones still run, from compute capability 9.0 on.

A layer's kernels are so short that memory would idle between them. Each therefore starts early, asks for its
weights, and only then waits. Before `wait_for_inputs` a kernel writes nothing, and reads only what was there
when the pass began.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from logitless.decode.stack import tiles

AT_START, AT_INPUTS, AT_SUMS = map(tl.constexpr, (tiles.AT_START, tiles.AT_INPUTS, tiles.AT_SUMS))


@triton.jit
def start_next(OVERLAP: tl.constexpr, now: tl.tensor = True) -> None:
    if OVERLAP:  # noqa: SIM102
        if now:
            gdc_launch_dependents()


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_wait()


@triton.jit
def prefetch(starts: tl.tensor, size: tl.tensor) -> None:
    """Bring `size` bytes from each address into the L2 cache. Both are multiples of 16, one a thread."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [starts.to(tl.int64), size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
