"""A tiny DiffusionGemma, and ways to run and watch it."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from machine import DEVICE

from logitless.bench.denoising_model import thin_model

transformers = pytest.importorskip("transformers")
generation = pytest.importorskip("transformers.models.diffusion_gemma.generation_diffusion_gemma")

VOCAB, CANVAS, STEPS = 512, 8, 6


def tiny(dtype=torch.float32, layers=2):
    torch.manual_seed(0)
    model = thin_model(32, VOCAB, CANVAS, torch.float32, layers)
    # So that the canvas and self-conditioning matter, and entropies lie on both sides of the bound.
    for name, weight in model.named_parameters():
        if "proj" in name:
            weight.normal_(0, weight.shape[-1] ** -0.5)
    model.lm_head.weight.normal_(0, 0.7)
    return model.to(DEVICE, dtype)


def prompts(batch=3):
    return torch.randint(3, 500, (batch, 5), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def generate(model, ids=None, *, seed=0, bound=0.1, **options):
    """The output of two canvases, and the next random number."""
    torch.manual_seed(seed)
    usual = {"max_new_tokens": 2 * CANVAS, "max_denoising_steps": STEPS, "return_dict_in_generate": True}
    usual["sampler_config"] = generation.EntropyBoundSamplerConfig(bound)
    output = model.generate(prompts() if ids is None else ids, **usual | options)
    return output.sequences.tolist(), output.tokens_per_forward.tolist(), torch.rand((), device=DEVICE).item()


def processors(function=lambda ids, scores: scores):
    return transformers.LogitsProcessorList([function])


def make_sure(model, *sequences):
    """These sequences put all their mass on token 7, and so finish in two steps."""

    def hook(module, inputs, hidden):
        chosen = torch.tensor([i in sequences for i in range(len(hidden))], device=DEVICE)
        return torch.where(chosen[:, None, None], 1.5 * model.lm_head.weight[7], hidden)

    return model.model.decoder.norm.register_forward_hook(hook)


@contextlib.contextmanager
def watching(model):
    """What the decoder gets and gives at each step."""
    decoder, steps = model.model.decoder, []
    with (
        decoder.embed_tokens.register_forward_pre_hook(
            lambda _, x: steps.append(SimpleNamespace(canvas=x[0]))
        ),
        decoder.self_conditioning.register_forward_pre_hook(lambda _, x: setattr(steps[-1], "signal", x[1])),
        decoder.register_forward_hook(lambda _, x, out: setattr(steps[-1], "hidden", out.last_hidden_state)),
    ):
        yield steps


@pytest.fixture
def light_compiler(monkeypatch):
    """torch.compile traces as usual, but on a CPU builds no kernels."""
    stock = torch.compile
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch, "compile", lambda f, mode, **options: stock(f, backend="eager", **options))
    torch.compiler.reset()
