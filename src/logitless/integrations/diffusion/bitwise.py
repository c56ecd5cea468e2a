"""Stock's step to the bit, with the stop reusing the entropy that acceptance has just computed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical

from logitless.integrations.diffusion.stand_in import StandIn


class Bitwise(StandIn):
    _entropy: Tensor | None = None

    def _prepare_sampler(self, config: Any) -> Any:
        sampler = self._model._prepare_sampler(config)
        return _Sharing(sampler, accept_canvas=partial(self._accept, sampler))

    def _prepare_diffusion_stopping_criteria(self, config: Any) -> Any:
        stopping = self._model._prepare_diffusion_stopping_criteria(config)
        return stopping and _Sharing(stopping, call=partial(self._stop, stopping))

    def _compile_functions(self, sampler: Any, stopping: Any) -> Any:
        """Compiled acceptance rounds its entropy differently from the stop, so it has none to share."""
        return *super()._compile_functions(sampler.stock, None)[:3], stopping

    def _accept(self, sampler: Any, current: Tensor, drawn: Tensor, logits: Tensor, _: Tensor) -> Tensor:
        """Not `canvas.accept`, whose sums round differently from stock's."""
        self._entropy = Categorical(logits=logits).entropy()
        rising, order = self._entropy.sort()
        chosen = rising.cumsum(-1) - rising <= sampler.entropy_bound
        sampler.accepted_token_mask = torch.empty_like(chosen).scatter_(-1, order, chosen)
        return drawn.where(sampler.accepted_token_mask, current)

    def _stop(self, stopping: Any, argmax: Tensor, logits: Tensor) -> Tensor:
        """`logits` differ from acceptance's only for finished sequences, whose answer no longer counts."""
        entropy, self._entropy = self._entropy, None
        stable = stopping(argmax, logits.new_zeros(len(argmax), 1, 1))  # one entry has no entropy
        if entropy is not None and entropy.dtype == logits.dtype:
            self._report.entropy_reuses += 1
        elif stable.any():
            self._report.entropy_misses += 1
            entropy = Categorical(logits=logits).entropy()
        else:
            return stable
        return stable & (entropy.mean(-1) < stopping.confidence_threshold)


class _Sharing:
    """Stock's sampler or stop, with a method replaced."""

    def __init__(self, stock: Any, **methods: Any) -> None:
        vars(self).update(methods, stock=stock)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def __call__(self, *arguments: Tensor) -> Tensor:
        return self.call(*arguments)
