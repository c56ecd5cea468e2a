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
        generations: How many `generate` calls we decoded, as a "graph" or "eager"; for a diffusion model,
            "fused", "from logits" or "bitwise".
        entropy_reuses: Bitwise denoising steps whose stop reused the entropy of their acceptance.
        entropy_misses: Those whose stop had to compute it again.
        stock_generations: How many ran stock, by reason.
        undrafted_generations: How many we decoded without the model's drafter, by reason.
        drafters_dropped: How many carried on without it, as too few of its drafts were accepted.
        rounds: Rounds of speculative decoding, counted once for each sequence that took part.
        round_tokens: The tokens that those gave.
        non_finite_rounds: Those in which a draft's logits were NaN or infinite.
    """

    model: str
    taken_over: dict[str, str] = field(default_factory=dict)
    left_stock: dict[str, str] = field(default_factory=dict)
    calls: int = 0
    engines: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)
    logits_built: int = 0
    generations: Counter[str] = field(default_factory=Counter)
    entropy_reuses: int = 0
    entropy_misses: int = 0
    stock_generations: Counter[str] = field(default_factory=Counter)
    undrafted_generations: Counter[str] = field(default_factory=Counter)
    drafters_dropped: int = 0
    rounds: int = 0
    round_tokens: int = 0
    non_finite_rounds: int = 0

    @property
    def acceptance_length(self) -> float | None:
        """The mean tokens a round, from 1 to the drafter's block size. None before the first round."""
        return self.round_tokens / self.rounds if self.rounds else None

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
        reasons += [
            f"  {n} without the drafter, because {why}" for why, n in self.undrafted_generations.most_common()
        ]
        if self.entropy_reuses or self.entropy_misses:
            reasons.append(f"entropies: {self.entropy_reuses} reused, {self.entropy_misses} computed again")
        if self.drafters_dropped:
            reasons.append(
                f"  {self.drafters_dropped} dropped the drafter, because too few drafts were accepted"
            )
        if self.rounds:
            reasons.append(
                f"acceptance length: {self.acceptance_length:.2f} tokens in each of {self.rounds} rounds"
            )
        if self.non_finite_rounds:
            reasons.append(f"  {self.non_finite_rounds} had drafts that were not finite")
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
