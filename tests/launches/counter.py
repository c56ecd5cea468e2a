import torch

from logitless.counter import CounterExperts, CounterOptimizer

HOMES = ("logitless.counter",)


def launch():
    """A training step. Its widths need one chunk a thread, since more only repeat the same code."""
    from logitless.counter import activation_kernel
    from logitless.kernels.launch import rehearsing

    layer = CounterExperts(2, 32, 32, dtype=torch.bfloat16)
    optimizer, x = CounterOptimizer(layer), torch.ones(4, 32, dtype=torch.bfloat16)
    layer(x, torch.tensor([[0, 1]] * 4), torch.ones(4, 2)).sum().backward()
    optimizer.step()
    with rehearsing():
        activation_kernel.backward(x, x, torch.ones(4), torch.arange(4).int(), "gelu", False)
