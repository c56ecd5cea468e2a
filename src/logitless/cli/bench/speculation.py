"""Time a round of speculative decoding."""

import argparse
from functools import partial
from importlib.util import find_spec
from typing import Any

from logitless.bench import generation
from logitless.bench.timing import in_turns
from logitless.cli.bench.options import add_head, add_timing, chosen_heads
from logitless.cli.dflash.options import add_count
from logitless.cli.options import chosen_device
from logitless.cli.output import print_environment, print_json, print_table

_QWEN3_8B = {"states": 8192, "dim": 4096, "vocab": 151936, "layers": 36}
_PLAIN, _PEER = "plain step", "dflash package"


def add_ops(ops: Any) -> None:
    op = ops.add_parser("dflash", help="a round of speculative decoding on a model of Qwen3-8B's shape")
    add_head(op)
    op.set_defaults(bench=_bench, shape=[(_QWEN3_8B["states"], _QWEN3_8B["dim"], _QWEN3_8B["vocab"])])
    add_count(op, "--layers", _QWEN3_8B["layers"], "of the target", least=3)
    add_count(op, "--block", 16, "rows of a block", least=2)
    add_count(op, "--prompts", 1, "batch size; the dflash package takes only one")
    add_count(op, "--prompt-tokens", 1024, "of context")
    add_count(op, "--rounds", 64, "timed in a call")
    add_count(op, "--repeats", 3, "timed calls of each")
    add = op.add_argument
    add("--bits", type=int, nargs="+", choices=[16, 8, 4], default=[16, 8, 4], help="of the drafter")
    add("--mode", choices=list(generation.MODES), default="greedy")
    add_timing(op)


def _bench(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    if not args.json:
        print_environment(device)
    results = []
    for sample, inputs in chosen_heads(args, device):
        heads = max(4, sample.weight.shape[1] // 512 * 4)
        model = generation.model_around(sample, args.layers, (heads, heads // 4))
        results.append({"head": list(sample.weight.shape[::-1]), "inputs": inputs} | _measure(model, args))
        if not args.json:
            _print(results[-1], args)
    if args.json:
        names = ("dtype", "layers", "block", "prompts", "prompt_tokens", "rounds", "repeats", "mode")
        print_json(device, {name: getattr(args, name) for name in names}, results)
    return 0


def _measure(model: Any, args: argparse.Namespace) -> dict[str, Any]:
    from logitless.bench.speculation import Ours, Peer, drafter_like

    drafter = drafter_like(model, args.block)
    rounds = {f"{bits}-bit drafter": Ours(model, drafter, bits) for bits in args.bits}
    contenders: dict[str, Any] = {_PLAIN: Ours(model, None), **rounds}
    if args.prompts == 1 and find_spec("dflash"):
        contenders[_PEER] = Peer(model, drafter)
    ids = generation.prompts(model, args.prompts, args.prompt_tokens)["input_ids"]
    calls = {
        name: partial(call, ids, args.rounds, args.block, generation.MODES[args.mode])
        for name, call in contenders.items()
    }
    for call in 2 * [*calls.values()]:  # compiles and records
        call()
    rows: dict[str, Any] = {name: {"each_ms": ms} for name, ms in in_turns(calls, args.repeats).items()}
    for name, ours in rounds.items():
        rows[name]["stages_ms"], rows[name]["distinct_tokens"] = ours.stages(args.seconds / 5)
    return {"rows": rows, "report": str(next(iter(rounds.values())).report)}


def _print(result: dict[str, Any], args: argparse.Namespace) -> None:
    rows, shape = result["rows"], "x".join(map(str, result["head"]))
    print(
        f"\n{args.layers} random layers under a {result['inputs']} {shape} head, {args.dtype}, {args.mode}, "
        f"block {args.block}, {args.prompts} x {args.prompt_tokens} tokens of context"
    )
    stages = next(list(row["stages_ms"]) for row in rows.values() if "stages_ms" in row)
    table = [
        [
            name,
            f"{row['each_ms']:.2f}",
            f"{row['each_ms'] / rows[_PLAIN]['each_ms']:.3f}",
            f"{rows[_PEER]['each_ms'] / row['each_ms']:.1f}" if _PEER in rows and name != _PLAIN else "-",
            *(f"{row['stages_ms'][stage]:.3f}" if "stages_ms" in row else "-" for stage in stages),
        ]
        for name, row in rows.items()
    ]
    print_table(["", "ms", "x plain step", "faster than dflash", *stages], table)
    if _PEER not in rows:
        print("The dflash package is timed if it is installed, and for one prompt.")
    print(f"\n{result['report']}")
