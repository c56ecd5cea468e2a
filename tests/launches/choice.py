import torch

HOMES = ("logitless.dflash.choice_kernels",)


def launch():
    """At the published drafter's sizes. What is launched does not depend on values."""
    from logitless.dflash import choice_kernels
    from logitless.dflash.layers import Selector
    from logitless.kernels.launch import rehearsing

    with rehearsing():
        best = choice_kernels.best_candidates(torch.empty(2, 151936), torch.empty(151936).bfloat16(), 16)
        blocks = type(best)(*(part[None] for part in best))
        projected, anchors = torch.empty(1, 2, 256).bfloat16(), torch.zeros(1, dtype=torch.int64)
        choice_kernels.walk(Selector(1, 1, 256).bfloat16(), projected, anchors, blocks, blocks.logits)
