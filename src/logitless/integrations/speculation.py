"""A patched model's drafter, and the `generate` calls that it serves."""

from os import PathLike
from typing import Any

import torch

from logitless.dflash.drafter import Drafter
from logitless.dflash.speculation import Drafting, Speculator
from logitless.dflash.storage import open_drafter
from logitless.integrations.decoding.kept import Kept
from logitless.integrations.decoding.obstacles import model_obstacle
from logitless.integrations.decoding.plan import Plan
from logitless.integrations.decoding.prompts import Prompts
from logitless.integrations.decoding.request import Request, penalised_ids
from logitless.integrations.model_patch import patch_of
from logitless.integrations.patching import patch
from logitless.integrations.report import Report
from logitless.integrations.taps import target_of


class Undrafted(Exception):
    """The call is decoded without the drafter. The message says why."""


def _drafter_for(model: Any, drafter: Drafter | str | PathLike[str]) -> Drafter:
    """Refuses one that cannot serve the model, before its weights are read."""
    if not isinstance(drafter, Drafter | str | PathLike):
        raise TypeError(f"drafter must be a Drafter, a path or a Hub name, not {type(drafter).__name__}")
    if obstacle := model_obstacle(model):
        raise ValueError(f"a drafter cannot serve this {type(model).__name__}: {obstacle}")
    if isinstance(drafter, Drafter):
        target_of(model).check(drafter.config, drafter.source)
        return drafter
    stored = open_drafter(drafter)
    target_of(model).check(stored.skeleton.config, stored.skeleton.source)
    return stored.load()


def patch_with_drafter(model: Any, given: Drafter | str | PathLike[str]) -> Report:
    drafter = _drafter_for(model, given)
    report, installed = patch(model), patch_of(model)
    if installed is None or not installed.routes_generate:
        raise ValueError(
            f"a drafter cannot serve this {type(model).__name__}: {report.left_stock['generate']}"
        )
    kept = installed.kept
    with kept.lock:
        kept.forget()  # so that a call in progress does not hand back the last drafter's engine
        kept.drafter = drafter
    bits = min((part.bits for _, part in drafter.projections() if part.bits), default=None)
    packing = f", in {bits} bits" if bits else ""
    report.take_over("drafts", f"blocks of {drafter.config.block_size} from {drafter.source}{packing}")
    return report


def started(plan: Plan, kept: Kept, request: Request, prompts: Prompts) -> Speculator:
    """An engine that is ready for its first round. Raises `Undrafted`."""
    batch = len(prompts.counts)
    if obstacle := _call_obstacle(plan, request, prompts):
        raise Undrafted(obstacle)
    try:
        drafting = _placed(plan, kept, batch)
        if drafting.rows(batch) == 1:
            raise Undrafted("a round would not pay at this batch size")
        return _prepared(_speculator(plan, kept, drafting), request, prompts)
    except torch.OutOfMemoryError:
        kept.release()
    raise Undrafted("the drafter does not fit in memory")  # out here, the failure's tensors are gone


def count(engine: Speculator, report: Report) -> None:
    tally = engine.account.tally
    report.rounds += tally.rounds
    report.round_tokens += tally.tokens
    report.non_finite_rounds += tally.non_finite
    report.drafters_dropped += not engine.account.pays


def _call_obstacle(plan: Plan, request: Request, prompts: Prompts) -> str | None:
    config = request.config
    if request.watched:
        if config.return_dict_in_generate and (config.output_scores or config.output_logits):
            return "the call returns each step's logits"
        return "a logits processor or stopping criterion must see each step"
    if config.return_dict_in_generate and len(prompts.counts) > 1 and request.rules.stop:
        return "the call returns a batch's cache, which holds the padding after each stop"
    if plan.positions is not None and max(prompts.counts) + request.budget > plan.positions:
        return "the text may outgrow the model's positions"
    return None


def _placed(plan: Plan, kept: Kept, batch: int) -> Drafting:
    with kept.lock:
        if kept.drafting is not None and not kept.drafting.suits(batch):
            kept.release()
        if (drafting := kept.drafting) is None:
            assert kept.drafter is not None
            target = target_of(plan.model)
            layers = (p for p in plan.model.get_decoder().parameters() if p.shape != target.embedding.shape)
            read = sum(weight.nbytes for weight in layers) + target.weight.nbytes
            try:
                drafting = Drafting.beside(kept.drafter, target, plan.vocab, read, batch)
            except ValueError as error:  # the model has changed since the patch
                raise Undrafted(str(error).partition(", with fingerprint")[0]) from error
            kept.drafting = None if plan.model.training or plan is not kept.plan else drafting
        return drafting


def _speculator(plan: Plan, kept: Kept, drafting: Drafting) -> Speculator:
    idle = kept.borrow(plan)
    if isinstance(idle, Speculator) and idle.drafting is drafting:
        return idle
    del idle  # before the next one is allocated
    make_body = plan.body_maker(graph=True, taps=drafting.drafter.config.target_layer_ids)
    return Speculator(make_body, plan.head, drafting, vocab=plan.vocab)


def _prepared(engine: Speculator, request: Request, prompts: Prompts) -> Speculator:
    slots, seen = request.budget + engine.drafting.rows(len(prompts.counts)), penalised_ids(request)
    taps = engine.start(prompts.tokens, prompts.lengths, request.rules, budget=slots, seen=seen).taps
    config = engine.drafting.drafter.config
    if taps is None or taps.shape != (
        *prompts.tokens.shape,
        len(config.target_layer_ids) * config.hidden_size,
    ):
        raise Undrafted("the model has no single residual stream to tap")
    engine.prepare(taps, prompts.counts, request.budget)
    return engine
