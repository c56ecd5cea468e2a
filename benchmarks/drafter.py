"""Decode held-out prompts one at a time, plainly and with each drafter, and compare speed and acceptance.

A text that loops is easy to draft, so its share of distinct 4-grams is reported too, and the quarter of the
texts that repeat least is reported apart.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import logitless
from logitless.bench.text import read_text
from logitless.bench.timing import elapsed_ms
from logitless.cli.dflash.options import add_count, prompts_from
from logitless.cli.loading import load_model, load_tokenizer
from logitless.cli.options import add_device, chosen_device
from logitless.cli.output import print_environment, print_table

HEADER = (
    "temperature",
    "drafter",
    "texts",
    "distinct 4-grams",
    "tokens a round",
    "dropped",
    "tokens/s",
    "gain",
)


class Call(NamedTuple):
    tokens: list[int]
    seconds: float
    rounds: int
    round_tokens: int
    dropped: int

    @property
    def distinct(self) -> float:
        grams = [tuple(self.tokens[at : at + 4]) for at in range(max(1, len(self.tokens) - 3))]
        return len(set(grams)) / len(grams)


def decode(model: Any, prompt: torch.Tensor, seed: int, new_tokens: int, temperature: float) -> Call:
    report = logitless.patch(model)
    report.rounds = report.round_tokens = report.drafters_dropped = 0
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    options = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0} | sampling
    torch.manual_seed(seed)
    texts: list[torch.Tensor] = []
    inputs = {"input_ids": prompt[None], "attention_mask": torch.ones_like(prompt)[None]}
    seconds = elapsed_ms(lambda: texts.append(model.generate(**inputs, **options)), prompt.device) / 1e3
    tokens = texts[0][0, len(prompt) :].tolist()
    return Call(tokens, seconds, report.rounds, report.round_tokens, report.drafters_dropped)


def cells(calls: list[Call], plain: list[Call]) -> list[str]:
    def speed(calls: list[Call]) -> float:
        return sum(len(call.tokens) for call in calls) / sum(call.seconds for call in calls)

    rounds = sum(call.rounds for call in calls)
    return [
        f"{statistics.mean(call.distinct for call in calls):.2f}",
        f"{sum(call.round_tokens for call in calls) / rounds:.2f}" if rounds else "-",
        str(sum(call.dropped for call in calls)),
        f"{speed(calls):,.0f}",
        f"{speed(calls) / speed(plain):.2f}",
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--text", type=Path, required=True, help="text that the drafters were not trained on")
    parser.add_argument("--temperature", type=float, nargs="+", default=[0.0, 0.7])
    add_count(parser, "--prompts", 32, "passages of the text", least=4)
    add_count(parser, "--prompt-tokens", 32, "in each", least=2)
    add_count(parser, "--new-tokens", 128, "at most")
    add_device(parser)
    args = parser.parse_args(argv)

    device, tokenizer = chosen_device(args.device), load_tokenizer(args.target)
    prompts = prompts_from(read_text(args.text), tokenizer, args.prompts, args.prompt_tokens, 0).to(device)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    models = {name: load_model(args.target, dtype, device) for name in (None, *args.drafters)}
    for name, model in models.items():
        logitless.patch(model, drafter=name)
    print_environment(device)
    for temperature in args.temperature:
        calls: dict[str | None, list[Call]] = {name: [] for name in models}
        for seed, prompt in enumerate(prompts):
            for name, model in models.items():
                run = partial(decode, model, prompt, seed, args.new_tokens, temperature)
                call = run()
                # First calls compile and record, and so does the first to drop its drafter.
                if all(earlier.dropped != call.dropped for earlier in calls[name]):
                    run()
                    call = run()
                calls[name].append(call)
        order = sorted(range(args.prompts), key=lambda index: -calls[None][index].distinct)
        rows = []
        for texts, chosen in (("all", order), ("most varied", order[: args.prompts // 4])):
            picked = {name: [made[index] for index in chosen] for name, made in calls.items()}
            rows += [
                [f"{temperature:g}", n or "none", texts, *cells(picked[n], picked[None])] for n in models
            ]
        print_table(HEADER, rows)


if __name__ == "__main__":
    main()
