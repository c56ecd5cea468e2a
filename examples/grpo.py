"""Reward a model for answering sums with digits, using TRL's GRPOTrainer.

python examples/grpo.py [--model NAME] [--steps N]
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import logitless


def share_of_digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def main(name: str, steps: int) -> None:
    prompts = Dataset.from_dict({"prompt": [f"The sum of {n} and {3 * n} is" for n in range(1, 65)]})
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=16,
            beta=0.04,
            learning_rate=1e-5,
            logging_steps=1,
            save_strategy="no",
            bf16=torch.cuda.is_available(),
        )
        trainer = GRPOTrainer(name, reward_funcs=share_of_digits, args=config, train_dataset=prompts)
        # With both patched, the policy and its reference round alike, so their divergence starts at zero.
        report = logitless.patch(trainer.model)
        logitless.patch(trainer.ref_model)
        trainer.train()
    print(report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    main(options.model, options.steps)
