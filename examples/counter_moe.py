"""Train a small byte-level mixture-of-experts model whose experts take six bits a weight.

python examples/counter_moe.py [--text FILE] [--steps N] [--save FILE]
"""

import argparse
import math
from pathlib import Path

import torch
from transformers import MixtralConfig, MixtralForCausalLM, get_cosine_schedule_with_warmup

from logitless import counter
from logitless.bench.text import read_text

CONTEXT, BATCH = 128, 16


def windows(data: torch.Tensor, count: int) -> torch.Tensor:
    return data.unfold(0, CONTEXT, 1)[torch.randint(len(data) - CONTEXT + 1, (count,))]


def main(text: str, steps: int, checkpoint: Path | None) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = torch.tensor(list(text.encode()), device=device)
    if len(data) < 20 * CONTEXT:
        raise SystemExit(f"the text must have at least {20 * CONTEXT} bytes")
    training, held_out = data[: -len(data) // 20], windows(data[-len(data) // 20 :], 64)

    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_local_experts": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = MixtralConfig(
        vocab_size=256, initializer_range=0.065, output_router_logits=True, **sizes, **heads
    )
    model = MixtralForCausalLM(config).to(device)
    print(counter.convert(model, skip=["self_attn"]))
    optimizer = counter.CounterOptimizer(model, dense_lr=3e-3)
    scheduler = get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)

    for step in range(1, steps + 1):
        batch = windows(training, BATCH)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % max(steps // 5, 1) == 0:
            with torch.no_grad():
                loss = model(held_out, labels=held_out, output_router_logits=False).loss
            print(f"step {step}: {loss.item() / math.log(2):.3f} bits a held-out byte")
    if checkpoint:
        counter.save(checkpoint, model, optimizer, {"scheduler": scheduler.state_dict()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="UTF-8 text (default: text that comes with Python)")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--save", type=Path, help="write a checkpoint here")
    options = parser.parse_args()
    try:
        main(read_text(options.text), options.steps, options.save)
    except (OSError, ValueError) as error:
        parser.error(str(error))
