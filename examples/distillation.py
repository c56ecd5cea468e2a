"""Distil a model into a new, narrower one, without building the logits of either.

python examples/distillation.py [--model NAME] [--steps N]

The teacher's head must be a plain product, as Llama's and Qwen's are. For one that scales or caps its
logits, pass `teacher_logit_scale` or `teacher_softcap` too.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from logitless import linear_divergence

LENGTH, TEMPERATURE = 128, 2.0


def main(name: str, steps: int) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    teacher = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    config = LlamaConfig(
        vocab_size=teacher.config.vocab_size,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    student = AutoModelForCausalLM.from_config(config).to(device)
    optimizer = torch.optim.AdamW(student.parameters(), lr=3e-3)

    text = topics["specialnames"]  # a chapter of Python's reference manual
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens.unfold(0, LENGTH, LENGTH).to(device)

    for step in range(steps):
        batch = rows[torch.randint(len(rows), (2,))]
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            with torch.no_grad():
                teacher_hidden = teacher.base_model(batch).last_hidden_state
            divergence = linear_divergence(
                student.base_model(batch).last_hidden_state,
                student.get_output_embeddings().weight,
                teacher_hidden,
                teacher.get_output_embeddings().weight,
                temperature=TEMPERATURE,
                reduction="mean",
            )
        loss = divergence * TEMPERATURE**2
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    main(options.model, options.steps)
