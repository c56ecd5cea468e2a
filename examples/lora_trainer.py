"""Fine-tune with transformers' Trainer and LoRA, on the body and on the head.

python examples/lora_trainer.py [--model NAME] [--steps N]
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import logitless

LENGTH = 128


def main(name: str, steps: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    adapters = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "lm_head"])
    model = get_peft_model(model, adapters)
    report = logitless.patch(model)

    text = topics["specialnames"]  # a chapter of Python's reference manual
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            logging_steps=1,
            save_strategy="no",
            bf16=torch.cuda.is_available(),
        )
        Trainer(model, arguments, train_dataset=rows).train()
    print(report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    main(options.model, options.steps)
