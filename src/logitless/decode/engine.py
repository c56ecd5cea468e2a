"""One decoding step: the body, the head, the draw, the positions and the stop flags."""

from collections.abc import Callable, Hashable
from importlib.util import find_spec

import torch
from torch import Tensor

from logitless.decode.body import Body, Passed
from logitless.decode.graphs import CaptureError, Recorder, Replay
from logitless.decode.rules import Rules
from logitless.decode.sizes import bucket
from logitless.kernels.support import unsupported
from logitless.sampling import PackedHead, row_seeds, sample

# The rows of a state. A step that emits several tokens a sequence has that many rows from TOKENS on.
LENGTHS, STATUS, TOKENS = range(3)
RUNNING, STOPPED, FAILED = range(3)

BodyMaker = Callable[[int, int, Body | None], Body]
"""Makes a body of a given batch size and capacity, which takes over the cache of a smaller body, if given."""

HeadMaker = Callable[[Tensor, int], PackedHead]
"""Makes a head to suit these typical hidden states, so many at a time."""

_KEPT_GRAPHS = 8
# Recording takes as long as three or four eager steps. It waits until so many may come, or have gone by.
_STEPS_TO_COME, _STEPS_GONE_BY = 6, 16
_TYPICAL = 64  # hidden states of the prompts that the head is packed to suit
_RESERVED_TOKENS = 1024  # a budget beyond this is often never used, so the cache grows when it is


class Engine:
    """Decodes batches one after another. Those of one size share a cache and graphs. Use in `decoding_mode`.

    The first step draws from the prompts' last hidden states. After it, a sequence's newest token is not in
    the cache yet. A step reads it and replaces it, and all else that a step writes can be written twice. So
    putting `state` back undoes a step.

    Attributes:
        state: int64 `[3, batch]`: each sequence's cached length, status and newest token.
        graph_obstacle: Why steps run eagerly although a graph was asked for.
    """

    body: Body
    head: PackedHead
    _seen: Tensor | None
    rows = 1  # that a step reads of each sequence

    def __init__(
        self, make_body: BodyMaker, make_head: HeadMaker, *, vocab: int, device: torch.device, graph: bool
    ) -> None:
        self.make_body, self.make_head = make_body, make_head
        self.vocab, self.device = vocab, device
        self.graph = graph and device.type == "cuda"
        self.graph_obstacle: str | None = None
        self.batch = self.capacity = 0
        self.rules = Rules()
        self.steps = 0
        self._longest = self._most = 0
        self._status_after = torch.zeros(vocab, dtype=torch.int64, device=device)
        self._suppressed = torch.zeros(vocab, dtype=torch.bool, device=device)
        self._graphs: dict[Hashable, Replay[Tensor]] = {}
        self._recorder = Recorder()
        self._eager_steps = 0  # since the graphs were last dropped
        self._compiled: dict[bool, Hashable] = {}  # the last key of a first step, and of a later one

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
            budget: The most steps that will follow, if known. It sizes the cache, and can spare a graph.
            seen: The `[batch, any]` ids to penalise, if not the prompts' own.
        """
        batch, rows = tokens.shape
        if batch != self.batch:
            self._resize(batch)
        self._most = rows + budget if budget is not None else 1 << 62
        wanted = self._capacity_for(min(self._most, rows + _RESERVED_TOKENS))
        suits = wanted <= self.capacity <= 4 * self._capacity_for(self._most)
        if not suits or self.body.keys[0].shape[2] != self.capacity:  # growing may have failed halfway
            self._drop_body()
            self.body, self.capacity = self.make_body(batch, wanted, None), wanted
        passed = self.body.prefill(tokens, lengths)
        lasts = lengths[:, None] - 1
        self._prefilled = passed.hidden.take_along_dim(lasts[..., None], 1)
        self._pack(passed.hidden, lasts)
        newest = tokens.gather(1, lasts)
        torch.cat([lasts.T, torch.zeros_like(lasts.T), newest.T], out=self.state)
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
            self._drop_graphs()
            wanted = self._capacity_for(max(needed, min(self._most, needed * 3 // 2)))
            self.body, self.capacity = self.make_body(self.batch, wanted, self.body), wanted

    def run(self, key: Hashable, function: Callable[[], Tensor], rehearse: Callable[[], object]) -> Tensor:
        """Call `function`, and record it for later calls with this key once that is likely to pay.

        `rehearse` launches the same Triton kernels and commits nothing; it has them compiled in parallel.
        """
        first = self.steps == 0  # it runs no layers, so no graph serves it
        if not first and (replay := self._graphs.get(key)) is not None:
            return replay()
        if not self.graph:
            return function()
        if self._compiled.get(first) != key:
            _compile_in_parallel(rehearse, self.body.keys[0])
            self._compiled[first] = key
        result = function()
        if not first:
            self._eager_steps += 1
            if self._most - self._longest - 2 >= _STEPS_TO_COME or self._eager_steps >= _STEPS_GONE_BY:
                self._record(key, function)
        return result

    def _record(self, key: Hashable, function: Callable[[], Tensor]) -> None:
        if len(self._graphs) == _KEPT_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        try:
            self._graphs[key] = self._recorder.record(function)
        except CaptureError as error:
            self.graph, self.graph_obstacle = False, str(error)

    def _capacity_for(self, slots: int) -> int:
        """On a GPU small batches get room to spare, which costs little and saves recording again."""
        return bucket(max(slots, 1024 // self.batch if self.device.type == "cuda" else 0), 128)

    def _resize(self, batch: int) -> None:
        self._drop_body()
        vars(self).pop("head", None)
        self.state = torch.zeros(3, batch, dtype=torch.int64, device=self.device)
        self.seeds = torch.zeros(batch, dtype=torch.int64, device=self.device)
        self._seen = None
        self.batch = batch

    def _drop_body(self) -> None:
        self._drop_graphs()
        self.capacity = 0
        vars(self).pop("body", None)

    def _drop_graphs(self) -> None:
        self._graphs.clear()
        self._eager_steps = 0

    def _pack(self, hidden: Tensor, lasts: Tensor) -> None:
        """Suit the head to each prompt's last states. A text's first is like no other, so it is left out."""
        if "head" in vars(self) and self.head.codes is None:
            return
        back = torch.arange(1 + _TYPICAL // self.batch, device=self.device)
        latest = (lasts - back).clamp_(min=1).minimum(lasts)
        typical = hidden.take_along_dim(latest[..., None], 1).flatten(0, 1)
        if "head" in vars(self):
            self.head.repack(like=typical)
        else:
            self.head = self.make_head(typical, self.batch * self.rows)

    def _step(self) -> Tensor:
        hidden = self._read()
        self._commit(*self._draw(hidden))
        return hidden

    def _read(self) -> Tensor:
        if self.steps == 0:
            return self._prefilled[:, 0]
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
