"""What a patch took over, and what has happened since."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(repr=False)
class Report:
    """Truthy when the loss is taken over. The report that `patch` returns keeps counting.

    Attributes:
        model: The name of the model's class.
        taken_over: Each part that runs on logitless, with what it computes.
        left_stock: Each part that does not, with the reason.
        calls: Forward passes that were given labels, TRL's among them.
        engines: How many of those calls each loss engine served.
        fallbacks: How many ran the stock loss, by reason.
        logits_built: How many times logits that had been skipped were needed after all.
        generations: How many `generate` calls we decoded, as a "graph" or "eager".
        stock_generations: How many ran stock, by reason.
    """

    model: str
    taken_over: dict[str, str] = field(default_factory=dict)
    left_stock: dict[str, str] = field(default_factory=dict)
    calls: int = 0
    engines: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)
    logits_built: int = 0
    generations: Counter[str] = field(default_factory=Counter)
    stock_generations: Counter[str] = field(default_factory=Counter)

    def take_over(self, part: str, description: str) -> None:
        self.left_stock.pop(part, None)
        self.taken_over[part] = description

    def leave_stock(self, part: str, reason: str) -> None:
        self.taken_over.pop(part, None)
        self.left_stock[part] = reason

    def decide_generate(self, obstacle: str | None) -> None:
        if obstacle:
            self.leave_stock("generate", obstacle)
        else:
            self.take_over("generate", "greedy search and sampling")

    def note(self, part: str, reason: str | None) -> None:
        """Say why a part is missing, or take that back."""
        if reason is None:
            self.left_stock.pop(part, None)
        else:
            self.leave_stock(part, reason)

    def count(self, *, engine: str | None = None, obstacle: str | None = None) -> None:
        """Count one call. It has neither an engine nor an obstacle if every label was ignored."""
        self.calls += 1
        if obstacle:
            self.fallbacks[obstacle] += 1
        elif engine:
            self.engines[engine] += 1

    def generate_lines(self) -> list[str]:
        served = [*self.generations.items(), ("stock", self.stock_generations.total())]
        if not (total := sum(n for _, n in served)):
            return []
        reasons = [f"  {n} stock, because {why}" for why, n in self.stock_generations.most_common()]
        return [f"generate calls: {total} ({', '.join(f'{n} {name}' for name, n in served)})", *reasons]

    def __bool__(self) -> bool:
        return "loss" in self.taken_over

    def __repr__(self) -> str:
        lines = [f"logitless on {self.model}"]
        lines += [f"{part}: taken over ({what})" for part, what in self.taken_over.items()]
        lines += [f"{part}: left stock, because {why}" for part, why in self.left_stock.items()]
        if self.calls:
            served = [*self.engines.items(), ("stock", self.fallbacks.total())]
            lines.append(
                f"calls with labels: {self.calls} ({', '.join(f'{n} {name}' for name, n in served)})"
            )
            lines += [f"  {n} stock, because {why}" for why, n in self.fallbacks.most_common()]
            lines.append(f"logits built on demand: {self.logits_built}")
        return "\n  ".join([*lines, *self.generate_lines()])
