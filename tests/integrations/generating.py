"""Tiny models and prompts for comparing decoding with stock's."""

import copy

import torch
from integrations.tiny_models import tiny
from machine import DEVICE

import logitless

STEPS = 10


def decoding(family="llama", dtype=torch.float32, **options):
    return tiny(family, **options).to(DEVICE, dtype).eval()


def pair(*args, **kwargs):
    """A stock model, a patched copy and the patch's report."""
    stock = decoding(*args, **kwargs)
    patched = copy.deepcopy(stock)
    return stock, patched, logitless.patch(patched)


def prompts(lengths=(5, 1, 11), seed=0):
    """Padded on the left."""
    width = max(lengths)
    ids = torch.randint(3, 100, (len(lengths), width), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(DEVICE), "attention_mask": mask.to(DEVICE)}


def generate(model, inputs=None, **options):
    torch.manual_seed(0)
    return model.generate(**(inputs or prompts()), **{"max_new_tokens": STEPS} | options)


def assert_served(report, calls=1):
    assert report.generations == {"graph" if DEVICE.type == "cuda" else "eager": calls}, report
    assert not report.stock_generations, report


def assert_same_text(stock, patched, inputs=None, **options):
    expected = generate(stock, inputs, **options)
    assert generate(patched, inputs, **options).tolist() == expected.tolist()
    return expected
