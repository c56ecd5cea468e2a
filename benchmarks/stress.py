"""Many training steps or `generate` calls of changing lengths, on a GPU: memory and builds must stay flat.

Ends by running out of memory in a call, and checking that the model then gives what it gave before.

    python benchmarks/stress.py {train,generate} [--calls 2000]
"""

import argparse
import gc
import random
import sys

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import logitless
from logitless.cli.output import print_environment, print_table
from logitless.kernels.launch import Kernel

DEVICE = torch.device("cuda", 0)
VOCAB = 128_256


def train(model: Qwen3ForCausalLM, batch: int, length: int) -> torch.Tensor:
    ids = torch.arange(batch * length, device=DEVICE).view(batch, length) * 7919 % 5000
    model.zero_grad()
    loss = model.train()(ids, labels=ids).loss
    loss.backward()
    return loss.detach()


def generate(model: Qwen3ForCausalLM, batch: int, length: int) -> torch.Tensor:
    ids = torch.arange(batch * length, device=DEVICE).view(batch, length) % VOCAB
    mask = torch.ones_like(ids)
    return model.eval().generate(ids, attention_mask=mask, max_new_tokens=1 + length % 16, do_sample=False)


def builds() -> int:
    return sum(len(found._ready) for found in gc.get_objects() if type(found) is Kernel)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["train", "generate"])
    parser.add_argument("--calls", type=int, default=2000)
    args, sizes = parser.parse_args(), random.Random(0)
    call = train if args.what == "train" else generate
    print_environment(DEVICE)
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans each new shape for a quarter of a second
    config = Qwen3Config(
        vocab_size=VOCAB,
        hidden_size=1152,
        intermediate_size=2048,
        num_hidden_layers=1,
        num_attention_heads=8,
        num_key_value_heads=2,
        pad_token_id=0,
    )
    with DEVICE:
        model = Qwen3ForCausalLM(config).bfloat16()
    report, optimizer, rows = (
        logitless.patch(model),
        torch.optim.AdamW(model.parameters(), 1e-3, fused=True),
        [],
    )
    for done in range(1, args.calls + 1):
        call(model, sizes.randint(1, 8), sizes.randint(2, 1024))
        optimizer.step()
        if done % max(1, args.calls // 5) == 0:
            call(model, 2, 64)  # so that what is held is that of one shape
            mib = (
                torch.cuda.memory_allocated(),
                torch.cuda.max_memory_allocated(),
                torch.cuda.memory_reserved(),
            )
            rows.append([str(done), *(str(size >> 20) for size in mib), str(builds())])
            print(f"{done} calls", file=sys.stderr)
            torch.cuda.reset_peak_memory_stats()
    print_table(("calls", "MiB held", "peak", "reserved", "builds"), rows)

    before = call(model, 2, 64)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 2**27) / torch.cuda.mem_get_info()[1]
    )
    try:
        call(model, 64, 4096)
    except torch.OutOfMemoryError:
        print("ran out of memory")
    torch.cuda.set_per_process_memory_fraction(1.0)
    print("the same result afterwards:", torch.equal(call(model, 2, 64), before))
    print(report)


if __name__ == "__main__":
    main()
