import torch

HOMES = ("logitless.dflash.speculation_kernels",)


def launch():
    from logitless.dflash import speculation_kernels
    from logitless.kernels.launch import rehearsing

    state, tokens = torch.zeros(3, 2, dtype=torch.int64), torch.zeros(2, 16, 8, dtype=torch.int64)
    read = tokens[..., 0]
    with rehearsing():
        noise = speculation_kernels.draft_noise(tokens[:, 1:], state[0], state[0], 1.0)
        speculation_kernels.accept(state, read, read, read.bool(), noise, state[0], state[0])
