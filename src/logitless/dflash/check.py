"""Comparing a drafter, as it is run, with a reference kit.

A drafter's faults leave the text right and only cost acceptance, so nothing else shows them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.decode.stack.packed import Matrix
from logitless.dflash.choice import Chooser
from logitless.dflash.context import Context
from logitless.dflash.drafter import Drafter
from logitless.dflash.kit import Kit, Window
from logitless.dflash.recording import drafted
from logitless.verify.rule import relative_error

HEAD_ROW_COUNTS = (1, 2, 8, 15, 16)
_FEWEST_DISPUTED = 8  # with fewer, rounding alone could decide the selector's verdict
_HEAD_ROWS_AT_ONCE = 8192


class Limits(NamedTuple):
    cosine: float
    error: float
    agreement: float
    kept: float  # as a share of the kit's
    tap_error: float = 0.08
    selector: float = 0.5
    head_error: float = 0.01


LIMITS = {
    None: Limits(0.99, 0.05, 0.8, 0.95),
    8: Limits(0.99, 0.05, 0.8, 0.95),
    4: Limits(0.9, 0.25, 0.5, 0.9),
}


class Finding(NamedTuple):
    name: str
    value: float
    least: float | None = None
    most: float | None = None

    @property
    def passed(self) -> bool:
        """NaN never passes a bound."""
        return (self.least is None or self.value >= self.least) and (
            self.most is None or self.value <= self.most
        )


class Anchor(NamedTuple):
    window: int
    position: int
    token: int
    own: list[int]  # what the target goes on to choose, as far as the window reaches
    chosen: list[int]
    plain: list[int]
    kit_chosen: list[int]
    kit_plain: list[int]

    def kept(self, series: str) -> int:
        matches = [a == b for a, b in zip(getattr(self, series), self.own, strict=False)]
        return [*matches, False].index(False)


class Verdict(NamedTuple):
    findings: list[Finding]
    anchors: list[Anchor]

    @property
    def passed(self) -> bool:
        return all(finding.passed for finding in self.findings)


@torch.no_grad()
def check_kit(
    kit: Kit,
    drafter: Drafter,
    context: Context,
    chooser: Chooser,
    taps: Callable[[Tensor, Sequence[int]], Tensor],
    limit: int | None = None,
) -> Verdict:
    """`context` is for one sequence of a window's length. `limit` bounds the anchors of each window.

    The drafter reads the kit's taps, and the target's own are compared with those.
    """
    pairs: dict[str, list[Tensor]] = defaultdict(list)
    anchors, tap_errors, non_finite = [], [], 0
    for number in kit.windows:
        window = Window(*(part.to(drafter.device) for part in kit.read(number, drafter.config)))
        length, starts = kit.true_length(number), window.starts[: limit and max(limit, kit.starts)]
        stored = window.taps.transpose(0, 1)
        own_taps = taps(window.ids[None, :length], kit.layers)[0].unflatten(1, stored.shape[1:])
        # The median, since a text's first rows can be a thousand times larger than the others.
        tap_errors.append(
            ((own_taps - stored[:length]).norm(dim=2) / stored[:length].norm(dim=2)).median(0)[0]
        )

        context.add(stored.flatten(1)[None].to(drafter.dtype), starts.new_zeros(1))
        rows, chosen, plain = drafted(context, chooser, window.ids, starts)
        non_finite += int((~rows.isfinite().all(2)).sum())
        for name, ours, theirs in (
            ("keys", context.keys[0][0, :, : min(kit.rows, length)], window.key0[:, :length]),
            ("values", context.values[0][0, :, : min(kit.rows, length)], window.value0[:, :length]),
            ("block rows", rows[: kit.starts], window.hidden),
        ):
            pairs[name].append(torch.stack([ours.float(), theirs]).flatten(1, 2).cpu())
        ids, own = window.ids.tolist(), window.own[:length].tolist()
        lists = (part.tolist() for part in (starts + 1, chosen, plain, window.drafts, window.plain))
        for at, *series in zip(*lists, strict=False):
            anchors.append(Anchor(number, at, ids[at], own[at : at + kit.block - 1], *series))

    limits = LIMITS[min((p.bits for _, p in drafter.projections() if p.bits), default=None)]
    findings = [Finding("target's taps: error", float(torch.cat(tap_errors).max()), most=limits.tap_error)]
    for name, parts in pairs.items():
        findings += _closeness(name, torch.cat(parts, 1), limits)
    findings.append(Finding("non-finite rows", non_finite, most=0))
    findings += _tokens(anchors, limits) + _head(chooser, torch.cat(pairs["block rows"], 1)[1], limits)
    return Verdict(findings, anchors)


def _closeness(name: str, pair: Tensor, limits: Limits) -> list[Finding]:
    ours, theirs = pair.double()
    cosines = (ours * theirs).sum(1) / (ours.norm(dim=1) * theirs.norm(dim=1)).clamp(min=1e-30)
    return [
        Finding(f"{name}: lowest cosine", float(cosines.min()), least=limits.cosine),
        Finding(f"{name}: error", relative_error(ours, theirs), most=limits.error),
    ]


def _tokens(anchors: list[Anchor], limits: Limits) -> list[Finding]:
    names = ("chosen", "plain", "kit_chosen", "kit_plain")
    tokens = {name: torch.tensor([getattr(anchor, name) for anchor in anchors]) for name in names}
    kept = {name: sum(anchor.kept(name) for anchor in anchors) / len(anchors) for name in names}
    findings = []
    for ours in names[:2]:
        equal = (tokens[ours] == tokens[f"kit_{ours}"]).double().mean()
        # One changed draft can cost a whole block, which a small kit would count as a collapse.
        least = limits.kept * kept[f"kit_{ours}"] - tokens[ours].shape[1] / len(anchors)
        findings += [
            Finding(f"{ours} tokens: share equal", float(equal), least=limits.agreement),
            Finding(f"{ours} drafts kept: the kit's", kept[f"kit_{ours}"]),
            Finding(f"{ours} drafts kept: ours", kept[ours], least=max(0, least)),
        ]
    disputed = tokens["kit_chosen"] != tokens["kit_plain"]
    followed, ignored = (int((disputed & (tokens["chosen"] == tokens[name])).sum()) for name in names[2:])
    if votes := followed + ignored:
        bound = limits.selector if votes >= _FEWEST_DISPUTED else None
        findings.append(Finding("selector's changes: share made", followed / votes, least=bound))
    return findings


def _head(chooser: Chooser, rows: Tensor, limits: Limits) -> list[Finding]:
    """The head's product where it runs, against float32 on the host. Each count may take another kernel."""
    rows = rows[torch.arange(max(HEAD_ROW_COUNTS)) % len(rows)].to(chooser.dtype)
    blocks = range(0, chooser.matrix.shape[0], _HEAD_ROWS_AT_ONCE)
    truth = torch.cat([rows.float() @ _on_host(chooser.matrix[at : at + blocks.step]).T for at in blocks], 1)
    findings = []
    for count in HEAD_ROW_COUNTS:
        error = relative_error(chooser.products(rows[:count].to(chooser.matrix.device)).cpu(), truth[:count])
        findings.append(
            Finding(f"head on {count} row{'s' * (count > 1)}: error", error, most=limits.head_error)
        )
    return findings


def _on_host(matrix: Matrix) -> Tensor:
    return matrix.cpu().float() if isinstance(matrix, Tensor) else matrix.to("cpu").dense()
