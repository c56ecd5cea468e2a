"""Time `generate`, patched and stock."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch

from logitless.bench import generation
from logitless.bench.generation import MODES, OURS, PEERS, QWEN3_SMALL
from logitless.bench.timing import elapsed_ms, in_turns
from logitless.cli.bench.options import add_head, chosen_heads
from logitless.cli.options import add_device, at_least, chosen_device
from logitless.cli.output import print_environment, print_json, print_table

_STATES = 8192


def add_ops(ops: Any) -> None:
    op = ops.add_parser("generate", help="generate on a model of Qwen3-0.6B's shape")
    add_head(op)
    op.set_defaults(bench=_bench, shape=[(_STATES, QWEN3_SMALL["dim"], QWEN3_SMALL["vocab"])])
    add, usual = op.add_argument, "(default: %(default)s)"
    add(
        "--family",
        metavar="TYPE",
        help="this transformers model type instead, such as gpt2, with a flat head",
    )
    add("--layers", type=at_least(1), default=QWEN3_SMALL["layers"], help=usual)
    add("--prompts", type=at_least(1), nargs="+", default=[1, 16], help=f"batch sizes {usual}")
    add("--prompt-tokens", type=at_least(1), default=128, help=usual)
    add("--new-tokens", type=at_least(1), nargs="+", default=[256, 32], help=usual)
    add("--modes", nargs="+", choices=list(MODES), default=list(MODES), help=usual)
    add("--changing", action="store_true", help="precede each timed call by one with another batch size")
    add("--peers", nargs="*", choices=list(PEERS), help="(default: all; on a CPU, eager)")
    add("--repeats", type=at_least(1), default=3, help=f"timed calls of each {usual}")
    add("--json", action="store_true")
    add_device(op)


def _bench(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    if args.peers is None:
        args.peers = list(PEERS) if device.type == "cuda" else ["eager"]
    if not args.json:
        print_environment(device)
    results = []
    with tempfile.TemporaryDirectory() as empty:  # so that first calls compile
        caches = {name: os.path.join(empty, name) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        with mock.patch.dict(os.environ, caches):
            for model, inputs in _models(args, device):
                head = list(model.get_output_embeddings().weight.shape[::-1])
                results.append({"head": head, "inputs": inputs} | _measure(model, args, device))
                if not args.json:
                    _print(results[-1], args)
    if args.json:
        names = ("family", "dtype", "layers", "prompt_tokens", "changing", "repeats")
        print_json(device, {name: getattr(args, name) for name in names}, results)
    return 0


def _models(args: argparse.Namespace, device: torch.device) -> Iterator[tuple[Any, str]]:
    if args.family:
        yield generation.family_model(args.family, args.layers, getattr(torch, args.dtype), device), "flat"
    else:
        for sample, inputs in chosen_heads(args, device):
            yield generation.model_around(sample, args.layers), inputs


def _measure(model: Any, args: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    model.generate(**generation.prompts(model, 1, 8), max_new_tokens=2)  # starts the device's libraries
    generators, report = generation.contenders(model, args.peers)
    first_calls, rates = [], []

    def call_ms(name: str, batch: int, mode: str, tokens: int) -> float:
        generate = partial(generators[name], **MODES[mode])
        if args.changing:
            generate(**generation.prompts(model, batch + 1, 8), max_new_tokens=1)
        inputs = generation.prompts(model, batch, args.prompt_tokens)
        return elapsed_ms(partial(generate, **inputs, max_new_tokens=tokens), device)

    for batch, mode, tokens in product(args.prompts, args.modes, sorted(args.new_tokens, reverse=True)):
        measures = {name: partial(call_ms, name, batch, mode, tokens) for name in generators}
        case = {"prompts": batch, "mode": mode, "new_tokens": tokens}
        first_calls.append(case | {name: measure() / 1e3 for name, measure in measures.items()})
        for measure in measures.values():
            measure()  # a second call may still record graphs
        times = in_turns(measures, args.repeats)
        rates.append(case | {name: 1e3 * batch * tokens / ms for name, ms in times.items()})
    return {"tokens_per_second": rates, "first_call_seconds": first_calls, "report": str(report)}


def _print(result: dict[str, Any], args: argparse.Namespace) -> None:
    names = [OURS, *args.peers]
    shape = "x".join(map(str, result["head"]))
    print(
        f"\n{args.layers} random {args.family or 'qwen3'} layers under a {result['inputs']} {shape} head, "
        f"{args.dtype}, prompts of {args.prompt_tokens} tokens"
    )
    rows = []
    for rate, first in zip(result["tokens_per_second"], result["first_call_seconds"], strict=True):
        best = max((rate[name] for name in args.peers), default=None)
        rows.append(
            [
                *(str(rate[key]) for key in ("prompts", "mode", "new_tokens")),
                *(f"{rate[name]:,.0f}" for name in names),
                f"{rate[OURS] / best:.2f}" if best else "-",
                " / ".join(f"{first[name]:.1f}" for name in names),
            ]
        )
    header = [
        "prompts",
        "",
        "new tokens",
        *(f"{name} tokens/s" for name in names),
        "x best peer",
        "first call, s",
    ]
    print_table(header, rows)
    print(f"\n{result['report']}")
