"""One rank of `test_data_parallel.py`: runs every case, and saves what the test compares."""

import sys
from itertools import product

import torch
import torch.distributed as dist
from integrations.tiny_models import batch, tiny
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import logitless

RANKS = 2
LAYOUTS = ("ddp", "root", "alone", "grouped", "tied", "tied group", "lora", "bfloat16")
CASES = list(product(LAYOUTS, ("before", "after")))
STEPS = ("plain", "one rank ignored", "logits read", "logits in the loss")


def build(layout):
    model = tiny(
        "gemma2", num_hidden_layers=1, tie_word_embeddings="tied" in layout, final_logit_softcapping=3.0
    )
    if layout == "lora":
        return get_peft_model(
            model, LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        )
    return model


def spread(model, layout, mesh):
    if layout == "ddp":
        return DistributedDataParallel(model)
    core = model.get_base_model() if layout == "lora" else model
    body, head = core.model, core.lm_head
    units = {
        "root": [],
        "tied": [],
        "grouped": [[body.norm, head]],
        "tied group": [[body.embed_tokens, head]],
    }
    policy = (
        MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        if layout == "bfloat16"
        else MixedPrecisionPolicy()
    )
    for unit in [*body.layers, *units.get(layout, [head]), model]:
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    return model


def train(model, rows):
    """Each step's loss, gradients and first row of logits. Their mean over ranks is one process's."""
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.01), []
    for seed, step in enumerate(STEPS):
        inputs = batch(RANKS, seed=seed)
        if step == "one rank ignored":
            inputs["labels"][1] = -100
        count = (inputs["labels"][:, 1:] != -100).sum() * len(rows) / RANKS
        outputs = model(**{name: value[rows] for name, value in inputs.items()}, num_items_in_batch=count)
        loss = outputs.loss + (outputs.logits.square().mean() if step == "logits in the loss" else 0)
        loss.backward()
        gradients = [whole(p.grad) for p in model.parameters() if p.requires_grad]
        optimizer.step()
        optimizer.zero_grad()
        # Only one rank reads them, so a collective here would hang.
        logits = outputs.logits[0].detach().float() if step == "logits read" and 0 in rows else None
        results.append({"loss": loss.detach(), "gradients": gradients, "logits": logits})
    return results


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()


def run(layout, when, mesh):
    model = build(layout)
    if when == "before":
        logitless.patch(model)
    model = spread(model, layout, mesh)
    report = logitless.patch(model)
    return train(model, [dist.get_rank()]), report


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.save({case: run(*case, mesh) for case in CASES}, f"{sys.argv[1]}/{dist.get_rank()}.pt")
    dist.destroy_process_group()
