"""A patched model's `generate`: transformers prepares the call, and we run its loop."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from logitless.decode.engine import Engine
from logitless.decode.graphs import decoding_mode
from logitless.decode.loop import AHEAD, columns
from logitless.dflash.speculation import Speculator
from logitless.integrations import speculation
from logitless.integrations.decoding.kept import Kept
from logitless.integrations.decoding.layout import autocast_dtype, windows_of
from logitless.integrations.decoding.loops import as_output, follow, watch
from logitless.integrations.decoding.obstacles import context_obstacle
from logitless.integrations.decoding.plan import Plan, free_bytes
from logitless.integrations.decoding.prompts import Prompts, unpadded
from logitless.integrations.decoding.request import Request, argument_obstacle, penalised_ids, read_request
from logitless.integrations.decoding.trial import Unservable
from logitless.integrations.decoding.twin import Fingerprint
from logitless.integrations.report import Report

_SIGNATURE = inspect.signature(GenerationMixin.generate)


class _Declined(Exception):
    """Raised before `generate` has had any effect, so that it can start again on the model itself."""


def generate(model: Any, kept: Kept, report: Report, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(list(_SIGNATURE.parameters)[1:], args, strict=False)) | kwargs
    try:
        for name in ("custom_generate", "assistant_model"):
            if given.get(name) is not None:
                raise _Declined(f"the call passes {name}")
        if given.get("cache_implementation") == "paged":
            raise _Declined("the call asks for the paged cache")
        if isinstance(kept.plan, str):  # decline before the call is prepared, which stock would do again
            _current_plan(model, kept, report)
        return GenerationMixin.generate(_StandIn(model, kept, report), *args, **kwargs)
    except _Declined as reason:
        report.stock_generations[str(reason)] += 1
    kept.release()
    return GenerationMixin.generate(model, *args, **kwargs)


def _current_plan(model: Any, kept: Kept, report: Report) -> Plan:
    with kept.lock:
        autocast = autocast_dtype(model)
        if kept.fingerprint is None or not kept.fingerprint.holds() or autocast != kept.autocast:
            kept.forget()
            kept.autocast = autocast
            try:
                kept.plan = Plan(model, autocast)
            except Unservable as reason:
                kept.plan = str(reason)
            report.decide_generate(kept.plan if isinstance(kept.plan, str) else None)
            kept.fingerprint = Fingerprint(model)
        plan = kept.plan
    if not isinstance(plan, Plan):
        raise _Declined(plan)
    return plan


class _StandIn:
    """The model, as `generate` sees it. Unlike `custom_generate`, it gets the streamer and the tokenizer."""

    def __init__(self, model: Any, kept: Kept, report: Report) -> None:
        self._model, self._kept, self._report = model, kept, report
        self._speculator: Speculator | None = None  # the engine, if this call is decoded in rounds

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
        config, inputs = self._model._prepare_generation_config(*args, **kwargs)
        if obstacle := argument_obstacle(self._model, config, inputs):
            raise _Declined(obstacle)
        self._plan = _current_plan(self._model, self._kept, self._report)
        if obstacle := context_obstacle(self._model):
            raise _Declined(obstacle)
        return config, inputs

    def _prepare_cache_for_generation(self, config: Any, inputs: Any, *args: Any, **kwargs: Any) -> None:
        self._cache_arguments = args, kwargs

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        model, plan, config = self._model, self._plan, generation_config
        request = read_request(input_ids, config, logits_processor, stopping_criteria, streamer, plan.vocab)
        with decoding_mode(plan.device):
            try:
                if synced_gpus:
                    raise Unservable("the call asks for synced_gpus")
                prompts = self._prompts(request, inputs)
                engine = self._started(request, prompts)
            except (Unservable, torch.OutOfMemoryError) as error:
                reason = (
                    str(error) if isinstance(error, Unservable) else "a static cache does not fit in memory"
                )
            else:
                try:
                    return self._decode(request, prompts, engine)
                finally:  # also when a streamer raises, which is how a server cancels a request
                    self._account(engine)
        self._report.stock_generations[reason] += 1
        self._kept.release()
        args, kwargs = self._cache_arguments
        model._prepare_cache_for_generation(config, inputs, *args, **kwargs)
        return model._sample(
            input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **inputs
        )

    def _prompts(self, request: Request, inputs: dict[str, Any]) -> Prompts:
        model, plan = self._model, self._plan
        mask, embeddings = inputs.get("attention_mask"), len(model.get_input_embeddings().weight)
        try:
            prompts = unpadded(request.input_ids, mask, embeddings, plan.device)
        except ValueError as error:
            raise Unservable(str(error)) from error
        batch, width = request.input_ids.shape
        usual = GenerationMixin._prepare_position_ids_for_generation
        if type(model)._prepare_position_ids_for_generation is not usual:
            differs = inputs["position_ids"] != usual(model, request.input_ids, {"attention_mask": mask})
            if (differs if mask is None else differs & mask.bool()).any():
                raise Unservable("the model numbers its positions in its own way")
        if plan.rotary_span is not None and width + request.budget > plan.rotary_span:
            raise Unservable("the text may get long enough for the rotary frequencies to change")
        length = max(prompts.counts) + request.budget
        slides = any(window and window < length for window in windows_of(model).values())
        if slides and 2 * plan.layout.cache_bytes(batch * length) > free_bytes(plan.device):
            raise Unservable("a static cache without sliding windows may not fit in memory")
        return prompts

    def _started(self, request: Request, prompts: Prompts) -> Engine:
        plan = self._plan
        if self._kept.drafter is not None:
            try:
                self._speculator = speculation.started(plan, self._kept, request, prompts)
                return self._speculator
            except speculation.Undrafted as reason:
                self._report.undrafted_generations[str(reason)] += 1
        engine = self._kept.borrow(plan) or plan.engine()
        seen = penalised_ids(request)
        engine.start(prompts.tokens, prompts.lengths, request.rules, budget=request.budget, seen=seen)
        return engine

    def _decode(self, request: Request, prompts: Prompts, engine: Engine) -> Any:
        plan = self._plan
        if request.watched:
            generated = watch(request, engine)
        else:
            # A step that runs ahead of a stop token must not look up a position that the model lacks.
            cautious = plan.positions is not None and max(prompts.counts) + request.budget > plan.positions
            ahead = AHEAD if plan.device.type == "cuda" and not cautious else 1
            lengths = [count - 1 for count in prompts.counts]
            if self._speculator is None:
                generated = follow(request, columns(engine.advance, lengths, request.budget, ahead))
            else:
                generated = follow(request, self._speculator.columns(ahead))
        if request.streamer is not None:
            request.streamer.end()
        return as_output(self._model, request, generated, engine.body, prompts.counts)

    def _account(self, engine: Engine) -> None:
        plan = self._plan
        self._report.generations["graph" if engine.graph else "eager"] += 1
        for part, reason in (plan.notes | {"graph": engine.graph_obstacle}).items():
            self._report.note(part, reason)
        if self._speculator is not None:
            speculation.count(self._speculator, self._report)
        if not self._model.training:
            self._kept.keep(plan, engine)
