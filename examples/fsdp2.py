"""Fine-tune with FSDP2, on GPUs or on CPU ranks.

torchrun --nproc-per-node 2 examples/fsdp2.py [--model NAME] [--steps N]
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitless

LENGTH = 128


def main(name: str, steps: int) -> None:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cuda" if on_gpu else "cpu", (ranks,))

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    report = logitless.patch(model)
    policy = MixedPrecisionPolicy(torch.bfloat16 if on_gpu else None, reduce_dtype=torch.float32)
    for unit in [*model.base_model.layers, model]:
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    text = topics["specialnames"]  # a chapter of Python's reference manual
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens.unfold(0, LENGTH, LENGTH).to(mesh.device_type)

    for step in range(steps):
        batch = rows[[(step * ranks + rank) % len(rows)]]
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    if rank == 0:
        print(report)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    main(options.model, options.steps)
