"""A round of speculative decoding: draft a block, have the target read it, and keep what it would draw.

A draw's noise depends only on the sequence's seed, the position and the id. So the target draws at every
row just what it would have drawn there alone, and a draft is kept if it equals that draw. Whatever the
drafter does, the text is plain decoding's.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from logitless.decode.engine import LENGTHS, TOKENS, BodyMaker, Engine, HeadMaker
from logitless.decode.graphs import alongside
from logitless.decode.loop import columns
from logitless.dflash.choice import Chooser
from logitless.dflash.context import Context, open_context
from logitless.dflash.drafter import Drafter
from logitless.dflash.speculation_account import Account, Machine, Work, best_rows, round_cost
from logitless.dflash.speculation_reference import NON_FINITE
from logitless.dflash.speculation_selftest import round_path
from logitless.dflash.target import Target
from logitless.kernels.support import unsupported
from logitless.sampling import Sampled

_CANDIDATES = 8  # of a drafter without a selector, for the target's noise to choose among
_LEAST_WORTH_PACKING = 2**26  # bytes of a head
_MOST_PACKED_ROWS = 32  # with more, decoding packed weights takes longer than reading whole ones


class Drafting(NamedTuple):
    """A drafter on its target's device, with what it borrows. Engines of many batch sizes share one."""

    drafter: Drafter
    embedding: Tensor
    chooser: Chooser
    work: tuple[Work, Work]  # the target's and its own
    packs: bool

    @staticmethod
    def beside(drafter: Drafter, target: Target, vocab: int, target_bytes: int, batch: int) -> "Drafting":
        """The target gives the first `vocab` logits of its head, and reads `target_bytes` in a step."""
        drafter, head = drafter.beside(target), target.weight
        if not (packs := _packing_pays(drafter, batch)):
            for _, part in drafter.projections():
                part.unpack(drafter.dtype)
        bits = 8 if packs and head.nbytes >= _LEAST_WORTH_PACKING else None
        chooser = Chooser(drafter, target, bits=bits, head_rows=vocab, count=_CANDIDATES)
        read = chooser.matrix.nbytes + sum(part.matrix.nbytes for _, part in drafter.projections())
        work = Work(target.depth + 1, target_bytes), Work(len(drafter.layers) + 1, read)
        return Drafting(drafter, target.embedding, chooser, work, packs)

    def suits(self, batch: int) -> bool:
        return self.packs == _packing_pays(self.drafter, batch)

    def cost(self, batch: int, rows: int) -> float:
        """The plain steps that a round is reckoned to take as long as."""
        machine = Machine.of(self.drafter.device, self.drafter.dtype)
        return round_cost(*self.work, batch, self.drafter.config.block_size, rows, machine)

    def rows(self, batch: int) -> int:
        """The rows of each block that a round verifies. 1 if the batch is too large for rounds."""
        return best_rows(partial(self.cost, batch), self.drafter.config.block_size)


def _packing_pays(drafter: Drafter, batch: int) -> bool:
    """Only the kernels read packed weights as they lie."""
    few = batch == 1 or batch * drafter.config.block_size <= _MOST_PACKED_ROWS
    return few and not unsupported(drafter.device, drafter.dtype)


class Speculator(Engine):
    """An engine that can also decode in rounds: `start`, then `prepare`, then `columns`.

    Its bodies must give the drafter's taps. Between rounds, the drafter's context and the target's cache
    both cover all but each sequence's newest token, which is the next anchor.
    """

    account: Account
    context: Context

    def __init__(self, make_body: BodyMaker, make_head: HeadMaker, drafting: Drafting, *, vocab: int) -> None:
        super().__init__(make_body, make_head, vocab=vocab, device=drafting.drafter.device, graph=True)
        self.drafting, self._path = drafting, round_path(self.device)
        self._suppressed_early = torch.zeros_like(self._suppressed)

    def prepare(self, taps: Tensor, counts: list[int], budget: int) -> None:
        """Give the drafter the prompts that `start` has read, which have `counts` tokens."""
        rules, lengths = self.rules, self.state[LENGTHS]
        self._lengths, self._budget = [count - 1 for count in counts], budget
        self.account = Account(self._lengths, budget, self.drafting.cost(self.batch, self.rows))
        torch.add(lengths, budget, out=self._ends)
        if rules.suppresses:
            torch.add(lengths, 1 + rules.min_new_tokens, out=self._first_stops)
            self._fill(self._suppressed, rules.suppress)
            self._fill(self._suppressed_early, rules.suppress + rules.stop)
        if self._context_capacity != self.capacity:
            vars(self).pop("context", None)  # before the next one is allocated
            self._open_context()
        self.context.add(taps, torch.zeros_like(lengths))

    def columns(self, ahead: int) -> Iterator[list[int | None]]:
        """As `loop.columns`. The first step has no drafts, nor have those after rounds have ceased to pay."""
        account = self.account
        return columns(
            lambda: self.launch(self.rows if self.steps and account.pays else 1),
            self._lengths,
            self._budget,
            ahead,
            most=self.rows,
            observe=account.observe,
        )

    def launch(self, rows: int) -> Tensor:
        """A round, or with 1 row a step, without waiting for it. Gives what `accept` does."""
        self._longest = self.account.longest
        self.reserve(rows)
        if rows > 1 and self._context_capacity != self.capacity:
            self._grow_context()
        rules = self.rules
        key = (rows, *rules.filters.values(), rules.repetition_penalty, rules.suppresses, self._delays_stops)
        outcome = self.run(("round", *key), partial(self._round, rows), partial(self._rehearse, rows))
        self.account.launched(rows)
        self.steps += 1
        return outcome

    def draft(self, block: Tensor) -> tuple[Tensor, Tensor]:
        """From the drafter's rows, each anchor with its drafts, and the candidates' logits."""
        chooser, rules, (lengths, _, anchors) = self.drafting.chooser, self.rules, self.state
        rows = block[:, : self.rows]
        candidates, noise = chooser.candidates(rows), None
        if rules.temperature and rules.top_k != 1:
            noise = self._path.draft_noise(candidates.tokens, self.seeds, lengths, rules.temperature)
        drafts = chooser.walk(rows, anchors, candidates, noise).tokens
        return torch.cat([anchors[:, None], drafts], 1), candidates.logits

    def verify(self, read: Tensor, hidden: Tensor) -> Sampled:
        """What plain steps would draw after each of the `[batch, rows]` tokens that the target has read."""
        rules, rows = self.rules, read.shape[1]
        suppress, seen, noise = self._suppressed if rules.suppresses else None, None, {}
        if rules.temperature or self._delays_stops:
            positions = self.state[LENGTHS, :, None] + self._offsets[:rows]
        if rules.temperature:
            noise = {"seed": self.seeds[:, None].expand_as(read), "step": positions}
        if self._delays_stops:
            early = positions < self._first_stops[:, None]
            suppress = torch.where(early[..., None], self._suppressed_early, self._suppressed)
        if rules.penalises:
            seen = cast(Tensor, self._seen)[:, None].repeat(1, rows, 1)
            seen.scatter_(2, read[:, self._read_by[:rows, :rows]], True)
        penalties = {"suppress": suppress, "seen": seen, "repetition_penalty": rules.repetition_penalty}
        return self.head.sample(hidden, **rules.filters, **noise, **penalties)  # type: ignore[arg-type]

    @property
    def _delays_stops(self) -> bool:
        return bool(self.rules.stop and self.rules.min_new_tokens)

    def _resize(self, batch: int) -> None:
        vars(self).pop("context", None)
        super()._resize(batch)
        self.rows, self._context_capacity = self.drafting.rows(batch), 0
        self._ends, self._first_stops = (torch.zeros_like(self.seeds) for _ in range(2))
        rows = torch.arange(self.rows, device=self.device)
        self._offsets, self._read_by = rows + 1, rows.minimum(rows[:, None])

    def _round(self, rows: int) -> Tensor:
        lengths, _, anchors = self.state
        read, logits = (
            self.draft(self.context.block(anchors, lengths)) if rows > 1 else (anchors[:, None], None)
        )
        drawn = self._pass(read)
        outcome = self._path.accept(
            self.state, read, drawn.tokens, drawn.ok, logits, self._status_after, self._ends
        )
        if self.rules.penalises:
            cast(Tensor, self._seen).scatter_(1, outcome[TOKENS:NON_FINITE].T, True)
        return outcome

    def _pass(self, read: Tensor) -> Sampled:
        """Both caches take every row. Those of refused drafts lie past the lengths, where nothing reads."""
        if self.steps == 0:
            return self.verify(read, self._prefilled)
        passed = self.body.extend(read, self.state[LENGTHS])
        if read.shape[1] == 1:
            return self.verify(read, passed.hidden)
        # The context's launches are too short to keep memory busy by themselves.
        with alongside(
            partial(self.context.add, cast(Tensor, passed.taps), self.state[LENGTHS]), self.device
        ):
            return self.verify(read, passed.hidden)

    def _rehearse(self, rows: int) -> None:
        """Rehearsed drafts are unwritten memory, which must not reach the embedding."""
        lengths, _, anchors = self.state
        if rows > 1:
            self.draft(self.context.block(anchors, lengths))
        self._pass(anchors[:, None].repeat(1, rows))

    def _open_context(self) -> None:
        self._drop_graphs()
        self._context_capacity = 0
        self.context = open_context(self.drafting.drafter, self.drafting.embedding, self.batch, self.capacity)
        self._context_capacity = self.capacity

    def _grow_context(self) -> None:
        smaller = self.context.keys + self.context.values
        self._open_context()
        for old, new in zip(smaller, self.context.keys + self.context.values, strict=True):
            new[:, :, : old.shape[2]] = old
