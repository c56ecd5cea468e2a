"""Our denoising step in transformers' loop: from hidden states, or from logits that someone needs."""

import math
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from logitless.integrations.decoding.plan import free_bytes
from logitless.integrations.diffusion.conditioning import hidden_states
from logitless.integrations.diffusion.stand_in import StandIn
from logitless.integrations.report import Report
from logitless.sampling import PackedHead, canvas, denoise, row_seeds, sample

Draws = tuple[Tensor, Tensor, Tensor, Tensor]  # tokens, argmax, entropy, and what conditions the next step
_MOST_PERPLEXITY = 1 / 32  # of the vocabulary; a flatter canvas lists so many entries that the screen loses


class FromLogits(StandIn):
    """The model's own forward and the processors, then one pass over the logits."""

    _seeds: Tensor
    _history: Tensor
    _perplexity: float  # the positions' mean, at the canvas's last step

    def _prepare_sampler(self, config: Any) -> Any:
        self._first_step, self._steps_taken = config.max_denoising_steps, 0
        return self._model._prepare_sampler(config)

    def _denoising_step(
        self,
        *,
        decoder_forward: Callable[..., Any],
        current_canvas: Tensor,
        argmax_canvas: Tensor,
        input_ids: Tensor,
        self_conditioning_logits: Any,
        mask_mapping: dict[str, Tensor],
        finished_denoising: Tensor,
        cur_step: int,
        sampler: Any,
        logits_processor: Any,
        diffusion_stopping_criteria: Any,
        **inputs: Any,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        stopping, finished = diffusion_stopping_criteria, finished_denoising
        if starting := cur_step == self._first_step:
            self._start_canvas(current_canvas, 0 if stopping is None else stopping.stability_threshold)
        torch.compiler.cudagraph_mark_step_begin()
        inputs |= {"decoder_input_ids": current_canvas, "decoder_attention_mask": mask_mapping}
        output = self._decode(decoder_forward, self_conditioning_logits, starting, inputs)
        noise: dict[str, Any] = {"seed": self._seeds, "step": self._steps_taken}
        self._steps_taken += 1
        tokens, argmax, entropy, conditioning = self._draw(
            output, logits_processor, input_ids, cur_step, noise
        )

        accepted = canvas.accept(entropy, entropy_bound=sampler.entropy_bound)
        tokens = canvas.renoise(tokens, accepted, vocab=sampler.vocab_size, **noise)
        if stopping is not None:
            if len(finished) > 1 and not starting:  # a lone sequence is never stepped once it has finished
                frozen = finished[:, None]
                tokens, argmax = current_canvas.where(frozen, tokens), argmax_canvas.where(frozen, argmax)
                torch.where(frozen[..., None], self_conditioning_logits, conditioning, out=conditioning)
            threshold = stopping.confidence_threshold
            finished |= canvas.should_stop(argmax, entropy, self._history, confidence_threshold=threshold)
        self._perplexity = float(entropy.exp().mean())  # the loop waits for `finished` next in any case
        if math.isnan(self._perplexity):
            raise RuntimeError("a position's logits hold NaN or +inf, or nothing but -inf")
        return tokens, argmax, conditioning, finished

    def _start_canvas(self, tokens: Tensor, stability: int) -> None:
        self._perplexity = math.inf
        self._seeds = row_seeds(None, tokens.numel(), tokens.device).view(tokens.shape)
        self._history = torch.full((stability, *tokens.shape), -1, device=tokens.device)

    def _decode(
        self, forward: Callable[..., Any], conditioning: Tensor | None, starting: bool, inputs: dict[str, Any]
    ) -> Tensor:
        return forward(self_conditioning_logits=conditioning, **inputs).logits

    def _draw(self, output: Tensor, processors: Any, ids: Tensor, left: int, noise: dict[str, Any]) -> Draws:
        logits = processors(ids, output, cur_step=torch.full((), left, dtype=torch.int32, device=ids.device))
        drawn = sample(logits.float() if logits.dtype is torch.float64 else logits, stats=True, **noise)
        assert drawn.entropy is not None
        # A copy, as these may be a compiled forward's own buffer.
        kept = logits.to(self._model.model.decoder.embed_tokens.weight.dtype, copy=True)
        return drawn.tokens, drawn.argmax, drawn.entropy.where(drawn.ok, torch.nan), kept


class Fused(FromLogits):
    """`denoise` on the decoder's hidden states. The loop carries soft embeddings in place of logits."""

    def __init__(self, model: Any, report: Report) -> None:
        super().__init__(model, report)
        self.forward = MethodType(hidden_states, model)
        self._head: PackedHead | None = None

    def _decode(
        self, forward: Callable[..., Any], conditioning: Tensor | None, starting: bool, inputs: dict[str, Any]
    ) -> Tensor:
        if conditioning is None:  # zeros mean the same, and spare torch.compile a second graph
            weight = self._model.lm_head.weight
            conditioning = weight.new_zeros(*inputs["decoder_input_ids"].shape, weight.shape[1])
        elif starting:
            return forward(None, self_conditioning_logits=conditioning, **inputs)  # the caller's own
        return forward(conditioning, **inputs)

    def _draw(self, output: Tensor, processors: Any, ids: Tensor, left: int, noise: dict[str, Any]) -> Draws:
        temperature = 1 / processors(ids, 1.0, cur_step=left)  # they hold the schedule and nothing else
        layer, cap = self._model.lm_head, self._model.final_logit_softcapping
        if self._perplexity > _MOST_PERPLEXITY * len(layer.weight):
            return denoise(
                output, layer.weight, bias=layer.bias, softcap=cap, temperature=temperature, **noise
            )
        if self._head is None:
            self._head = self._packed(output)
        return denoise(output, self._head, temperature=temperature, **noise)

    def _packed(self, hidden: Tensor) -> PackedHead:
        """Packed for each call, so that it never serves stale weights."""
        layer, cap = self._model.lm_head, self._model.final_logit_softcapping
        bits = 8 if layer.weight.dtype is torch.bfloat16 else 16  # no other dtype is screened
        short = 2 * PackedHead.extra_bytes(layer.weight, bits) > free_bytes(layer.weight.device)
        self._report.note("packed head", "there is too little free memory" if short else None)
        return PackedHead(layer.weight, bits=16 if short else bits, bias=layer.bias, softcap=cap, like=hidden)
