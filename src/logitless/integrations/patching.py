"""`patch`, `unpatch` and `can_patch`. transformers is imported only when one is called."""

from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from logitless.integrations.report import Report
from logitless.loss.selftest import triton_obstacle

if TYPE_CHECKING:
    from logitless.dflash import Drafter
    from logitless.integrations.model_patch import ModelPatch


def patch(
    model: nn.Module, *, bitwise: bool = False, drafter: "Drafter | str | PathLike[str] | None" = None
) -> Report:
    """Make `model(..., labels=...)` compute its loss without building the logits, on this instance only.

    `model.generate` then decodes with a static cache, a packed head and, on a GPU, one graph a step.
    TRL's trainers then get this model's log-probabilities from the same engines.

    Args:
        model: A transformers causal or image-text model, bare or wrapped (PEFT, DDP, FSDP2, compile).
        bitwise: Keep every output equal to the unpatched model's bit for bit, so the loss and
            decoding stay stock.
        drafter: A `dflash.Drafter`, or what its `from_pretrained` reads, for `generate` to speculate
            with. It replaces an earlier one. One that cannot serve the model raises `ValueError`.

    Returns:
        A report that is truthy if the loss was taken over, says why if not, and counts later calls.
        A model of which nothing can be taken over is left untouched.
        Patching again returns the same report.
    """
    from logitless.integrations.installation import install
    from logitless.integrations.model_patch import ModelPatch, patch_of

    core = transformers_model(model)
    if drafter is not None:
        from logitless.integrations.speculation import patch_with_drafter

        if core is None or bitwise:
            cause = "bitwise=True keeps stock's decoding" if bitwise else "it is not a transformers model"
            raise ValueError(f"a drafter cannot serve this {type(model).__name__}: {cause}")
        return patch_with_drafter(core, drafter)
    if core is None:
        return _foreign_report(model)
    if existing := patch_of(core):
        if existing.bitwise != bitwise:
            raise ValueError(
                f"the model is already patched with bitwise={existing.bitwise}: unpatch it first"
            )
        if not (bitwise or existing.fuses_loss or existing.denoises):  # the loss's obstacle may be gone
            existing.fuses_loss = _examine(core, existing)
        return existing.report
    planned = ModelPatch(Report(type(core).__name__), bitwise)
    if _examine_diffusion(core, planned):
        planned.denoises = True
    elif bitwise:
        planned.report.leave_stock("loss", "bitwise=True keeps the stock loss")
        planned.report.leave_stock("generate", "bitwise=True keeps stock's cache, logits and draws")
    else:
        planned.fuses_loss = _examine(core, planned)
        planned.routes_generate = _examine_generate(core, planned.report)
    if bitwise or planned.fuses_loss or "generate" in planned.report.taken_over:
        install(core, planned)
    return planned.report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. Does nothing to a model that is not patched."""
    from logitless.integrations.installation import uninstall

    if (core := transformers_model(model)) is not None:
        uninstall(core)


def can_patch(model: nn.Module) -> Report:
    """The report that `patch` would give, without changing the model.

    On a GPU it is truthy only if the Triton path is on and passes its self-test there, so that a
    trainer can keep another fused loss rather than get our portable one.
    """
    from logitless.integrations.model_patch import ModelPatch

    core = transformers_model(model)
    if core is None:
        return _foreign_report(model)
    report = Report(type(core).__name__)
    if _examine_diffusion(core, ModelPatch(report)):
        return report
    _examine(core, ModelPatch(report))
    _examine_generate(core, report)
    if report and (weight := core.get_output_embeddings().weight).is_cuda:
        # A float32 model on a GPU is taken to train under autocast.
        dtype = torch.bfloat16 if weight.dtype is torch.float32 else weight.dtype
        if obstacle := triton_obstacle(weight.device, dtype):
            report.leave_stock("loss", f"the Triton path is unavailable: {obstacle}")
    return report


def _examine(core: nn.Module, planned: "ModelPatch") -> bool:
    """Fill in `planned`, and say whether it is worth installing."""
    from logitless.integrations import trl_seam
    from logitless.integrations.model_patch import stock_forward
    from logitless.integrations.obstacles import loss_obstacle
    from logitless.integrations.trial import TrialError, run_trial

    if obstacle := trl_seam.seam_obstacle():
        planned.report.leave_stock(trl_seam.PART, obstacle)
    if obstacle := loss_obstacle(core):
        planned.report.leave_stock("loss", obstacle)
        return False
    try:
        planned.record(run_trial(core, stock_forward(core)))
    except TrialError as error:
        # Flash attention still on the CPU, say. Every call checks for itself, so waiting is safe.
        reason = f"a trial on text alone could not run ({error}); the first call with labels decides"
        planned.report.leave_stock("loss", reason)
        return True
    return bool(planned.report)


def _examine_generate(core: nn.Module, report: Report) -> bool:
    """Whether `generate` is worth routing. Its first call runs a trial, and may report otherwise."""
    from logitless.integrations.decoding.obstacles import class_obstacle, model_obstacle
    from logitless.integrations.installation import generate_replaced

    lasting = "the model's generate has been replaced" if generate_replaced(core) else class_obstacle(core)
    report.decide_generate(lasting or model_obstacle(core))
    return lasting is None


def _examine_diffusion(core: nn.Module, planned: "ModelPatch") -> bool:
    """Whether this is a diffusion model. If so, fill in `planned`."""
    from logitless.integrations.diffusion.obstacles import is_diffusion_gemma

    if not is_diffusion_gemma(core):
        return False
    from logitless.integrations.diffusion.route import examine

    planned.routes_generate = examine(core, planned.report, planned.bitwise)
    return True


def transformers_model(model: nn.Module) -> Any:
    """The one outermost transformers model in `model`, or None."""
    from transformers import PreTrainedModel

    def outermost(module: nn.Module) -> set[nn.Module]:
        if isinstance(module, PreTrainedModel):
            return {module}
        return set().union(*map(outermost, module.children()))

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    found = outermost(model)
    return found.pop() if len(found) == 1 else None


def _foreign_report(model: nn.Module) -> Report:
    reason = "it is neither a transformers model nor a wrapper around exactly one"
    return Report(type(model).__name__, left_stock={"loss": reason})
