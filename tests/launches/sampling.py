import torch

from logitless.sampling import PackedHead, canvas_selftest, denoise, sample

HOMES = ("logitless.sampling",)


def launch():
    from logitless.kernels.launch import rehearsing

    weight, hidden = torch.randn(512, 512).bfloat16(), torch.randn(64, 512).bfloat16()
    flags = torch.zeros(64, 512, dtype=torch.bool)
    with rehearsing():
        sample(hidden, stats=True)
        sample(hidden[:, 1:].contiguous(), temperature=0)
        PackedHead(weight).sample(weight[:256], temperature=0)
        narrow = PackedHead(weight, bits=6)
        narrow.sample(hidden[:1])
        loaded = PackedHead(weight, bits=8, bias=weight[0], softcap=30.0)
        loaded.sample(hidden, suppress=flags, seen=flags, repetition_penalty=1.2)
        for head in (weight, loaded):
            denoise(hidden, head, temperature=0.5)
    canvas_selftest.self_test("", torch.device("cpu"))
