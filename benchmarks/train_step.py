"""Whole training steps (forward, backward, AdamW) at two small models' shapes. Needs a GPU.

The weights are random, which makes the softmax flat. With `--head`, a lifted real head and its hidden
states stand in at the end of the model, so that the loss sees a trained model's distributions.

    python benchmarks/train_step.py [--head head.safetensors]
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Gemma3TextConfig, Qwen3Config

import logitless
from logitless.bench import heads, peers
from logitless.bench.memory import peak_bytes
from logitless.bench.timing import median_ms
from logitless.loss.record import record_engines

BATCH, LENGTH, DEVICE = 8, 1024, torch.device("cuda")
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {
    "270M": (partial(Gemma3TextConfig, num_key_value_heads=1, head_dim=256), (262144, 640, 2048, 18, 4)),
    "0.6B": (partial(Qwen3Config, num_key_value_heads=8, head_dim=128), (151936, 1024, 3072, 28, 16)),
}


def give_real_head(model: nn.Module, path: Path) -> Tensor:
    """Install the head and its hidden states, and return the labels that go with them."""
    vocab, dim = model.lm_head.weight.shape
    sample = heads.lift(heads.load(path).to(DEVICE, torch.float32), BATCH * LENGTH, dim, vocab)
    model.lm_head.weight.data.copy_(sample.weight)
    hidden = sample.hidden.bfloat16().view(BATCH, LENGTH, dim)

    def substitute(module: nn.Module, inputs: object, out: Tensor) -> Tensor:
        return out if out.shape != hidden.shape else hidden + (out - out.detach())

    model.model.norm.register_forward_hook(substitute)
    return sample.labels.view(BATCH, LENGTH).roll(1, 1)


def report(name: str, model: nn.Module, ids: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def own_loss() -> Tensor:
        return model(ids, labels=ids, use_cache=False).loss

    def liger_loss() -> Tensor:
        hidden = model.model(ids, use_cache=False).last_hidden_state.flatten(0, 1)
        sample = heads.Sample(hidden, model.lm_head.weight, F.pad(ids[:, 1:], (0, 1), value=-100).flatten())
        return peers.of_loss(sample, None)["liger"]()(sample)

    def step(loss: Callable[[], Tensor]) -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    for arm, loss in (("stock", own_loss), ("liger", liger_loss), ("logitless", own_loss)):
        if arm == "logitless":
            logitless.patch(model)
        run = partial(step, loss)
        with record_engines() as engines:
            run()
        gib = (peak_bytes(run, DEVICE) + torch.cuda.memory_allocated()) / 2**30
        ms = median_ms({arm: run}, DEVICE, 0.5)[arm]
        print(f"{name}  {arm:9}  {ms:6.1f} ms  {gib:5.1f} GiB  {' '.join(engines)}", flush=True)
    logitless.unpatch(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", type=Path, help="from `logitless bench loss --save-head`")
    args = parser.parse_args()
    torch.manual_seed(0)
    for name, (config, sizes) in MODELS.items():
        with DEVICE:
            settings = config(tie_word_embeddings=True, **dict(zip(SIZES, sizes, strict=True)))
            model = AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).train()
        report(f"{name} flat", model, torch.randint(sizes[0], (BATCH, LENGTH), device=DEVICE))
        if args.head:
            report(f"{name} real", model, give_real_head(model, args.head))


if __name__ == "__main__":
    main()
