"""Compare a drafter or sidecar, as it runs here, with a reference kit. Exits with 1 past a threshold."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path

import torch

from logitless.bench.timing import median_ms
from logitless.cli.dflash.options import check_positions, load_pair
from logitless.cli.options import add_device, at_least, chosen_device
from logitless.cli.output import environment, print_environment, print_table
from logitless.decode.graphs import capture, decoding_mode
from logitless.dflash.check import Anchor, Finding, Verdict, check_kit
from logitless.dflash.choice import Chooser
from logitless.dflash.context import Context, PortableContext, open_context
from logitless.dflash.drafter import Drafter
from logitless.dflash.kit import INDEX_NAME, Kit, open_kit
from logitless.dflash.storage import find_sidecar, open_drafter

_SERIES = ("own", "chosen", "kit_chosen", "plain", "kit_plain")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kit", type=Path, metavar="KIT", help="the kit's folder")
    add("--drafter", help="a folder, a Hub name or a sidecar (default: the sidecar in the target's folder)")
    add("--host", action="store_true", help="run the portable path on the CPU")
    add("--limit", type=at_least(1), metavar="N", help="anchors of each window; at least the stored ones")
    add("--head-rows", type=at_least(0), default=0, metavar="N", help="draft from the first N tokens only")
    add("--head-bits", type=int, choices=(8, 4), help="draft from a copy of the head in so many bits")
    add("--drafts", action="store_true", help="list each anchor's drafts beside the kit's")
    add("--seconds", type=at_least(0, float), default=0.2, help="to time each stage (default: %(default)s)")
    add("--json", action="store_true")
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    device, kit = chosen_device("cpu" if args.host else args.device), open_kit(args.kit)
    if not (name := args.drafter or find_sidecar(args.target)):
        raise ValueError(f"{args.target} has no sidecar beside it: pass --drafter")
    stored = open_drafter(name)
    kit.check_drafter(stored.skeleton.config, str(name))
    check_positions(args.target, max(map(kit.true_length, kit.windows)), str(kit.folder / INDEX_NAME))
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model, drafter = load_pair(args.target, stored, dtype, device)
    if kit.target_fingerprint not in (None, actual := model.target.fingerprint()):
        cause = f"with fingerprint {kit.target_fingerprint}, not {actual}"
        raise ValueError(f"{kit.folder / INDEX_NAME} is for another target, {cause}")

    drafter = drafter.beside(model.target)
    opener = PortableContext if args.host else open_context
    context = opener(drafter, model.target.embedding, 1, kit.window + kit.block)
    head = {"bits": args.head_bits, "head_rows": args.head_rows or None}
    chooser = Chooser(drafter, model.target, portable=args.host, **head)
    with decoding_mode(device):
        verdict = check_kit(kit, drafter, context, chooser, model.decoding_taps, args.limit)
        times = _stage_times(kit, drafter, context, chooser, args.seconds)
    path = "portable" if isinstance(context, PortableContext) else "Triton"
    (_print_json if args.json else _print_report)(verdict, times, path, device, args.drafts)
    return int(not verdict.passed)


def _stage_times(
    kit: Kit, drafter: Drafter, context: Context, chooser: Chooser, seconds: float
) -> dict[str, float]:
    """Microseconds, at the end of a window."""
    window = kit.read(kit.windows[0], drafter.config)
    taps = window.taps.transpose(0, 1).flatten(1)[None].to(drafter.device, drafter.dtype)
    first, last = torch.tensor([[0], [kit.window]], device=drafter.device)
    anchors = window.ids[:1].to(drafter.device)
    rows = context.block(anchors, last)
    candidates = chooser.candidates(rows)
    stages: dict[str, Callable[[], object]] = {
        "context row": lambda: context.add(taps, first),
        "round: context": lambda: context.add(taps[:, : kit.block], first),
        "round: block": lambda: context.block(anchors, last),
        "round: head": lambda: chooser.candidates(rows),
    }
    if drafter.candidate_selector:
        stages["round: selector"] = lambda: chooser.walk(rows, anchors, candidates)
    for name, stage in stages.items():
        stage()
        if drafter.device.type == "cuda":  # as in a round, where launches cost nothing
            stages[name] = capture(stage, None)
    times = {name: 1e3 * ms for name, ms in median_ms(stages, drafter.device, seconds).items()}
    return times | {"context row": times["context row"] / kit.window}


def _print_json(
    verdict: Verdict, times: dict[str, float], path: str, device: torch.device, drafts: bool
) -> None:
    def described(finding: Finding) -> dict[str, object]:
        value = finding.value if math.isfinite(finding.value) else None  # JSON has no NaN
        return {"value": value, "least": finding.least, "most": finding.most, "passed": finding.passed}

    report = {
        "passed": verdict.passed,
        "environment": environment(device),
        "path": path,
        "anchors": len(verdict.anchors),
        "findings": {finding.name: described(finding) for finding in verdict.findings},
        "microseconds": times,
    }
    listed = {"drafts": [anchor._asdict() for anchor in verdict.anchors]} if drafts else {}
    print(json.dumps(report | listed, indent=2))


def _print_report(
    verdict: Verdict, times: dict[str, float], path: str, device: torch.device, drafts: bool
) -> None:
    print_environment(device)
    for anchor in verdict.anchors if drafts else ():
        _print_anchor(anchor)
    print(f"\n{len(verdict.anchors)} anchors on the {path} path\n")
    print_table(("measure", "value", "threshold", "verdict"), [_row(finding) for finding in verdict.findings])
    print()
    print_table(("stage", "microseconds"), [(name, f"{time:,.2f}") for name, time in times.items()])
    failed = [finding.name for finding in verdict.findings if not finding.passed]
    print(f"\nFAIL: {'; '.join(failed)}" if failed else "\npass")


def _row(finding: Finding) -> list[str]:
    bounds = [f"{sign} {n:.3g}" for sign, n in ((">=", finding.least), ("<=", finding.most)) if n is not None]
    verdict = ("pass" if finding.passed else "FAIL") if bounds else ""
    return [finding.name, f"{finding.value:.5g}", "".join(bounds), verdict]


def _print_anchor(anchor: Anchor) -> None:
    print(f"\nwindow {anchor.window}, position {anchor.position}, token {anchor.token}")
    for series in _SERIES:
        kept = "" if series == "own" else f"  kept {anchor.kept(series)}"
        print(f"  {series.replace('_', ' '):<10}{''.join(f'{t:>7}' for t in getattr(anchor, series))}{kept}")
