"""One decoding step: the body, the head, the draw, the positions and the stop flags."""

from collections.abc import Callable, Hashable
from importlib.util import find_spec

import torch
from torch import Tensor

from logitless.decode.body import Body, Passed
from logitless.decode.graphs import CaptureError, Replay, capture
from logitless.decode.rules import Rules
from logitless.decode.sizes import capacity_for
from logitless.kernels.support import unsupported
from logitless.sampling import PackedHead, row_seeds, sample

# The rows of a state. A step that emits several tokens a sequence has that many rows from TOKENS on.
LENGTHS, STATUS, TOKENS = range(3)
RUNNING, STOPPED, FAILED = range(3)

BodyMaker = Callable[[int, Body | None], Body]
"""Makes a body of a given capacity, which takes over the cache of the smaller body given, if any."""

HeadMaker = Callable[[Tensor], PackedHead]
"""Makes a head to suit these typical hidden states."""

_KEPT_GRAPHS = 8
_TYPICAL = 64  # hidden states of the prompts that the head is packed to suit
_RESERVED_TOKENS = 1024  # a budget beyond this is often never used, so the cache grows when it is


class Engine:
    """Decodes batches of one size, one after another, reusing its cache and graphs. Use in `decoding_mode`.

    A sequence's newest token is not in the cache yet. A step reads it and replaces it, and all else that a
    step writes can be written twice. So putting `state` back undoes a step.

    Attributes:
        state: int64 `[3, batch]`: each sequence's cached length, status and newest token.
        graph_obstacle: Why steps run eagerly although a graph was asked for.
    """

    body: Body
    head: PackedHead

    def __init__(
        self,
        make_body: BodyMaker,
        make_head: HeadMaker,
        *,
        batch: int,
        vocab: int,
        device: torch.device,
        graph: bool,
    ) -> None:
        self.make_body, self.make_head = make_body, make_head
        self.batch, self.vocab, self.device = batch, vocab, device
        self.graph = graph and device.type == "cuda"
        self.graph_obstacle: str | None = None
        self.capacity = 0
        self.state = torch.zeros(3, batch, dtype=torch.int64, device=device)
        self.seeds = torch.zeros(batch, dtype=torch.int64, device=device)
        self.rules = Rules()
        self.steps = 0
        self._longest = self._most = 0
        self._status_after = torch.zeros(vocab, dtype=torch.int64, device=device)
        self._suppressed = torch.zeros(vocab, dtype=torch.bool, device=device)
        self._seen: Tensor | None = None
        self._graphs: dict[Hashable, Replay[Tensor]] = {}

    def start(
        self,
        tokens: Tensor,
        lengths: Tensor,
        rules: Rules,
        *,
        seed: int | Tensor | None = None,
        budget: int | None = None,
        seen: Tensor | None = None,
    ) -> Passed:
        """Read right-padded `[batch, rows]` prompts of at least one token each, and pack the head afresh.

        Args:
            budget: The most steps that will follow, if known. It only sizes the cache.
            seen: The `[batch, any]` ids to penalise, if not the prompts' own.
        """
        rows = tokens.shape[1]
        self._most = rows + budget if budget is not None else 1 << 62
        wanted = capacity_for(min(self._most, rows + _RESERVED_TOKENS), self.batch)
        suits = wanted <= self.capacity <= 4 * capacity_for(self._most, self.batch)
        if not suits or self.body.keys[0].shape[2] != self.capacity:  # growing may have failed halfway
            self._graphs.clear()
            self.capacity = 0
            vars(self).pop("body", None)
            self.body, self.capacity = self.make_body(wanted, None), wanted
        passed = self.body.prefill(tokens, lengths)
        self._pack(passed.hidden, lengths)
        newest = tokens.gather(1, lengths[:, None] - 1)
        torch.stack([lengths - 1, torch.zeros_like(lengths), newest[:, 0]], out=self.state)
        self.seeds.copy_(row_seeds(seed if rules.temperature else 0, self.batch, self.device))
        self.steps, self._longest = 0, rows - 1
        self._adopt(rules)
        if rules.penalises:
            if self._seen is None:
                self._seen = torch.empty(self.batch, self.vocab, dtype=torch.bool, device=self.device)
            if seen is None:
                seen = tokens.where(torch.arange(rows, device=self.device) < lengths[:, None], newest)
            self._seen.zero_().scatter_(1, seen.to(self.device), True)
        return passed

    def advance(self) -> Tensor:
        """Take a step without waiting for it. Gives `state` itself."""
        self.step()
        return self.state

    def step(self) -> Tensor:
        """Take a step without waiting for it. Gives the hidden states, which the next step overwrites."""
        self.reserve(1)
        rules = self.rules
        if rules.suppresses and self.steps in (0, rules.min_new_tokens):
            early = rules.stop if self.steps < rules.min_new_tokens else ()
            self._fill(self._suppressed, rules.suppress + early)
        key = (*rules.filters.values(), rules.repetition_penalty, rules.suppresses, rules.pad)
        hidden = self.run(key, self._step, rehearse=lambda: self._draw(self._read()))
        self._count()
        return hidden

    def look(self) -> Tensor:
        """The next logits, for the caller to change and pass to `choose`."""
        self.reserve(1)
        return self.run("logits", lambda: self.head.logits(self._read()), rehearse=self._read).clone()

    def choose(self, scores: Tensor) -> Tensor:
        """Finish the step that `look` began, applying the rules' filters only. Gives the tokens."""
        drawn = sample(scores, **self.rules.filters, seed=self.seeds, step=self.state[LENGTHS] + 1)
        self._commit(drawn.tokens, drawn.ok)
        self._count()
        return self.state[TOKENS].clone()

    def stop(self, sequences: Tensor) -> None:
        """End the sequences where this boolean mask is set."""
        self.state[STATUS].clamp_(min=sequences * STOPPED)

    def rewind(self, state: Tensor, steps: int) -> None:
        """Go back to a copy of `state` that was made after that many steps."""
        self.state.copy_(state)
        self._longest -= self.steps - steps
        self.steps = steps

    def reserve(self, rows: int) -> None:
        """Grow the cache unless every sequence has room for that many more tokens."""
        needed = self._longest + rows
        if needed > self.capacity:
            self._graphs.clear()
            wanted = capacity_for(max(needed, min(self._most, needed * 3 // 2)), self.batch)
            self.body, self.capacity = self.make_body(wanted, self.body), wanted

    def run(self, key: Hashable, function: Callable[[], Tensor], rehearse: Callable[[], object]) -> Tensor:
        """Call `function`, as a graph from its second call with this key on.

        `rehearse` launches the same Triton kernels and commits nothing; it has them compiled in parallel.
        """
        if (replay := self._graphs.get(key)) is not None:
            return replay()
        if not self.graph:
            return function()
        _compile_in_parallel(rehearse, self.body.keys[0])
        result = function()
        if len(self._graphs) == _KEPT_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        try:
            self._graphs[key] = capture(function, next(iter(self._graphs.values()), None))
        except CaptureError as error:
            self.graph, self.graph_obstacle = False, str(error)
        return result

    def _pack(self, hidden: Tensor, lengths: Tensor) -> None:
        """Suit the head to each prompt's last states. A text's first is like no other, so it is left out."""
        back = torch.arange(1, 2 + _TYPICAL // self.batch, device=self.device)
        latest = (lengths[:, None] - back).clamp_(min=1).minimum(lengths[:, None] - 1)
        typical = hidden.take_along_dim(latest[..., None], 1).flatten(0, 1)
        if "head" in vars(self):
            self.head.repack(like=typical)
        else:
            self.head = self.make_head(typical)

    def _step(self) -> Tensor:
        hidden = self._read()
        self._commit(*self._draw(hidden))
        return hidden

    def _read(self) -> Tensor:
        return self.body.extend(self.state[TOKENS, :, None], self.state[LENGTHS]).hidden[:, 0]

    def _draw(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        rules = self.rules
        seen = self._seen if rules.penalises else None
        if seen is not None:
            seen.scatter_(1, self.state[TOKENS, :, None], True)
        drawn = self.head.sample(
            hidden,
            **rules.filters,
            seed=self.seeds,
            step=self.state[LENGTHS] + 1 if rules.temperature else 0,  # the new token's position
            suppress=self._suppressed if rules.suppresses else None,
            seen=seen,
            repetition_penalty=rules.repetition_penalty,
        )
        return drawn.tokens, drawn.ok

    def _commit(self, tokens: Tensor, ok: Tensor) -> None:
        lengths, status, _ = self.state
        running = status == RUNNING
        status = torch.where(running, self._status_after[tokens].masked_fill_(~ok, FAILED), status)
        self.state.copy_(torch.stack([lengths + 1, status, tokens.masked_fill(~running, self.rules.pad)]))

    def _count(self) -> None:
        self.steps += 1
        self._longest += 1

    def _adopt(self, rules: Rules) -> None:
        if rules.stop != self.rules.stop:
            self._fill(self._status_after, rules.stop)
        self.rules = rules

    def _fill(self, table: Tensor, ids: tuple[int, ...]) -> None:
        """Ones at the ids that the head has."""
        known = torch.tensor([i for i in ids if 0 <= i < self.vocab], dtype=torch.int64)
        table.zero_().index_fill_(0, known.to(self.device, non_blocking=True), 1)


def _compile_in_parallel(launches: Callable[[], object], like: Tensor) -> None:
    if not unsupported(like.device, like.dtype) and find_spec("triton"):
        from logitless.kernels.launch import rehearsing

        with rehearsing():
            launches()
