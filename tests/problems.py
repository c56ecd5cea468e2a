"""Seeded inputs, as dictionaries of a loss's arguments. They are the same on every device."""

import torch
from machine import DEVICE

# No multiple of any tile, and just wide enough for the screened engine.
TOKENS, DIM, VOCAB = 150, 80, 1100


def normal(*shape, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1000 + seed)
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def peaked(tokens=TOKENS, dim=DIM, vocab=VOCAB, *, dtype=torch.bfloat16, spread=4.0, seed=0):
    """Like a trained head: a few entries hold most of the mass, and labels are likely but often missed."""
    hidden = normal(tokens, dim, seed=10 * seed + 1) + normal(dim, seed=10 * seed + 2) / 2
    weight = normal(vocab, dim, seed=10 * seed + 3) * (spread / dim**0.5)
    labels = (hidden @ weight.T + 3 * normal(tokens, vocab, seed=10 * seed + 4)).argmax(1)
    return {"hidden": hidden.to(dtype), "weight": weight.to(dtype), "labels": labels}


def flat(tokens=TOKENS, dim=DIM, vocab=VOCAB, **options):
    """Like a fresh head: every entry is about as likely as any other."""
    return peaked(tokens, dim, vocab, spread=0.1, **options)


def ignoring(problem, positions=slice(0, None, 7), ignore_index=-100):
    labels = problem["labels"].clone()
    labels[positions] = ignore_index
    return problem | {"labels": labels}


def biased(problem):
    weight = problem["weight"]
    return problem | {"bias": normal(len(weight), seed=5, dtype=weight.dtype)}


def class_weighted(problem):
    return problem | {"class_weight": normal(len(problem["weight"]), seed=6).abs() + 0.1}


def adapted(problem, rank=16):
    """With a low-rank term, as LoRA adds."""
    hidden, weight = problem["hidden"], problem["weight"]
    features = normal(*hidden.shape[:-1], rank, seed=8, dtype=hidden.dtype)
    return problem | {"features": features, "up": normal(len(weight), rank, seed=9, dtype=weight.dtype) / 4}


def taught(problem, dim=48):
    """With a narrower teacher that half agrees with the student, in place of the labels."""
    student = {name: value for name, value in problem.items() if name != "labels"}
    narrow = {name: problem[name][..., :dim].contiguous() for name in ("hidden", "weight")}
    return student | {f"teacher_{name}": tensor for name, tensor in narrow.items()}


def masked(problem):
    """With a bias of minus infinity on a third of the entries, whole tiles among them, but on no label."""
    bias = biased(problem)["bias"]
    entries = torch.arange(len(bias), device=DEVICE)
    banned = (entries % 9 == 0) | ((entries >= 256) & (entries < 512))
    labels = torch.where(banned[problem["labels"]], 1, problem["labels"])
    return problem | {"bias": bias.masked_fill(banned, -torch.inf), "labels": labels}


def batched(problem, rows):
    """With the tokens as `rows` sequences."""
    return problem | {name: problem[name].unflatten(0, (rows, -1)) for name in ("hidden", "labels")}


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else sliced(tensor)


def sliced(tensor):
    return torch.stack([tensor, torch.ones_like(tensor)], -1)[..., 0]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
