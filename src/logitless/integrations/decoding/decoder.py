"""`Decoder`. transformers is imported only when one is made."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from logitless.decode.engine import FAILED, RUNNING, STATUS, TOKENS, Engine
from logitless.decode.graphs import decoding_mode
from logitless.decode.rules import Rules
from logitless.integrations.decoding.prompts import unpadded
from logitless.integrations.patching import transformers_model

if TYPE_CHECKING:
    from logitless.integrations.decoding.plan import Plan
    from logitless.integrations.decoding.twin import Fingerprint

Ids = int | Sequence[int] | Tensor | None


def _ids(name: str, given: Ids) -> tuple[int, ...]:
    ids = torch.as_tensor(() if given is None else given, device="cpu")
    if ids.ndim > 1 or (ids.is_floating_point() and ids.numel()):
        raise ValueError(f"{name} must be an id, a list of ids, or one boolean mask over the vocabulary")
    return tuple((ids.nonzero() if ids.dtype is torch.bool else ids).flatten().tolist())


class Step(NamedTuple):
    tokens: Tensor  # [batch]
    logits: Tensor | None  # float32 [batch, vocab], before suppression, the penalty and the temperature


class Decoder:
    """Decodes a transformers model one token a step. On a GPU a step is one CUDA graph.

    Args:
        model: A causal or image-text model, bare or wrapped. Each `prefill` sees its current weights.
        graph: False runs the same step eagerly, for debugging and profiling.
        max_length: The most tokens in a sequence, prompt included. By default the cache grows as needed.
        temperature: 0 is greedy. It, `top_k`, `top_p` and `min_p` are `sample`'s, but one number each.
        seed: `sample`'s: None, one seed, or one a sequence.
        suppress: Ids, or a boolean mask of them, that are never chosen, such as a head's padding.
        stop: Ids that finish a sequence.
        pad: What a finished sequence emits; the first stop id by default.
        bits: `PackedHead`'s.

    Raises:
        ValueError: If the model cannot be decoded this way, with the reason.
    """

    _plan: "Plan"
    _fingerprint: "Fingerprint"
    _engine: Engine | None
    _limit: int

    def __init__(
        self,
        model: nn.Module,
        *,
        graph: bool = True,
        max_length: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | Tensor | None = None,
        suppress: Ids = None,
        stop: Ids = None,
        pad: int | None = None,
        bits: int | None = None,
    ) -> None:
        self._model = transformers_model(model)
        if self._model is None:
            raise ValueError("model is neither a transformers model nor a wrapper around exactly one")
        suppress, stop = _ids("suppress", suppress), _ids("stop", stop)
        pad = next(iter(stop), 0) if pad is None else pad
        self._rules = Rules(temperature, top_k, top_p, min_p, repetition_penalty, suppress, stop, pad=pad)
        self._graph, self._max_length, self._seed, self._bits = graph, max_length, seed, bits
        self._examine()
        for name, ids in (("suppress", suppress), ("stop", stop), ("pad", (pad,))):
            if not all(0 <= token < self._plan.vocab for token in ids):
                raise ValueError(f"{name} has an id outside the vocabulary of {self._plan.vocab}")

    def prefill(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> None:
        """Start afresh from `[batch, tokens]` prompts, padded on the left. `step` gives the first token."""
        if not self._fingerprint.holds():
            self._examine()
        plan = self._plan
        embeddings = len(self._model.get_input_embeddings().weight)
        prompts = unpadded(input_ids, attention_mask, embeddings, plan.device)
        longest = prompts.tokens.shape[1]
        if longest > self._limit:
            raise ValueError(f"a prompt has {longest} tokens, but a sequence can have at most {self._limit}")
        engine, self._engine = self._engine, None
        with decoding_mode(plan.device):
            engine = engine or plan.engine(graph=self._graph, bits=self._bits)
            budget = None if self._max_length is None else self._limit - longest
            engine.start(prompts.tokens, prompts.lengths, self._rules, seed=self._seed, budget=budget)
        self._engine, self._longest = engine, longest

    def step(self, return_logits: bool = False) -> Step:
        """Choose each sequence's next token, without waiting for the device. The results are copies."""
        engine = self._started()
        if self._longest + engine.steps >= self._limit:
            raise RuntimeError(f"the cache is full: a sequence can have at most {self._limit} tokens")
        with decoding_mode(engine.device):
            before = engine.state.clone(), engine.steps
            try:
                hidden = engine.step()
                return Step(
                    engine.state[TOKENS].clone(), engine.head.logits(hidden) if return_logits else None
                )
            except BaseException:
                engine.rewind(*before)
                raise

    @property
    def finished(self) -> Tensor:
        """Boolean `[batch]`: the sequences that have emitted a stop id, or are not `ok`."""
        return self._started().state[STATUS] != RUNNING

    @property
    def ok(self) -> Tensor:
        """Boolean `[batch]`: false once a sequence's logits have held NaN or +inf, or been all -inf."""
        return self._started().state[STATUS] != FAILED

    def _started(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("call prefill first")
        return self._engine

    def _examine(self) -> None:
        from logitless.integrations.decoding.plan import Plan
        from logitless.integrations.decoding.trial import Unservable
        from logitless.integrations.decoding.twin import Fingerprint

        self._engine = None
        try:
            self._plan = plan = Plan(self._model)
        except Unservable as reason:
            raise ValueError(
                f"{type(self._model).__name__} cannot be decoded by logitless: {reason}"
            ) from reason
        self._fingerprint = Fingerprint(self._model)
        limits = (self._max_length, plan.rotary_span, plan.positions)
        self._limit = min(
            (limit for limit in limits if limit is not None), default=torch.iinfo(torch.int64).max
        )
