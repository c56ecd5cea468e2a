"""Tiny targets with drafters that are random, or that know the text."""

import copy

import torch
from drafters import random_drafter
from integrations.generating import decoding, prompts
from integrations.tiny_models import VOCAB

import logitless
from logitless.decode.engine import LENGTHS
from logitless.dflash.speculation import Speculator

BLOCK = 4


def drafter_of(model, **changes):
    config = model.config.get_text_config()
    sizes = {
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "num_target_layers": config.num_hidden_layers,
    }
    return random_drafter(**sizes | {"target_layer_ids": (0,), "num_hidden_layers": 1} | changes)


def trio(family="llama", dtype=torch.float32, drafter=None, **options):
    """A stock model, a copy that speculates, and its report."""
    stock = decoding(family, dtype, **options)
    patched = copy.deepcopy(stock)
    return stock, patched, logitless.patch(patched, drafter=drafter_of(stock, **drafter or {}))


def plain(model):
    patched = copy.deepcopy(model)
    logitless.patch(patched)
    return patched


class Oracle:
    """Replaces the drafts by a known text, spoiling a share of them. A graph follows later texts too."""

    def __init__(self, monkeypatch):
        self.texts, draft = {}, Speculator.draft

        def known(engine, rows):
            read, logits = draft(engine, rows)
            positions = engine.state[LENGTHS, :, None] + torch.arange(1, read.shape[1], device=read.device)
            read[:, 1:] = self.texts[len(read)].gather(1, positions)
            return read, logits

        monkeypatch.setattr(Speculator, "draft", known)

    def learn(self, sequences, inputs=None, wrong=0.0, seed=0):
        pads = (1 - (inputs or prompts())["attention_mask"]).sum(1).tolist()
        text = self.texts.setdefault(len(sequences), sequences.new_zeros(len(sequences), 2048))
        for row, pad in enumerate(pads):
            text[row, : sequences.shape[1] - pad] = sequences[row, pad:]
        spoiled = torch.rand(text.shape, generator=torch.Generator().manual_seed(seed)) < wrong
        text.copy_((text + spoiled.to(text.device)) % VOCAB)
        return sequences
