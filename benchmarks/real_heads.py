"""The screened engine's errors beside stock's, on three real heads as they are.

Without a GPU the kernels run in Triton's interpreter, which takes about twenty minutes.

    PYTHONPATH=tests python benchmarks/real_heads.py [--text FILE] [--tokens 512]
"""

import argparse
import contextlib
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

from transformers import AutoModelForMaskedLM, AutoTokenizer  # noqa: E402

import logitless  # noqa: E402
from logitless.bench import heads  # noqa: E402
from logitless.bench.text import read_text  # noqa: E402
from logitless.loss import dispatch, reference  # noqa: E402
from logitless.verify.rule import relative_error  # noqa: E402


@torch.no_grad()
def capture_masked(name: str, text: str, tokens: int, device: torch.device) -> heads.Sample:
    """What enters a masked model's head where every fourth token is masked."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForMaskedLM.from_pretrained(name)
    passages = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, 256, 256)
    passages = passages[:: len(passages) * 64 // tokens][: tokens // 64]
    masked = passages.clone()
    masked[:, 2::4] = tokenizer.mask_token_id
    head, hidden = model.get_output_embeddings(), []
    with head.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0][0, 2::4])):
        for passage in masked:
            model(passage[None])
    sample = heads.Sample(torch.cat(hidden), head.weight, passages[:, 2::4].flatten(), head.bias)
    return sample.to(device, torch.float32)


def results(log_probs: Callable[..., Any], sample: heads.Sample, **options: str) -> dict[str, Tensor]:
    names = ("hidden", "weight", "bias")[: 2 + (sample.bias is not None)]
    inputs = {name: getattr(sample, name).detach().requires_grad_() for name in names}
    found = log_probs(labels=sample.labels, entropy=True, **inputs, **options)
    gradients = torch.autograd.grad(found.log_probs.mean(), list(inputs.values()))
    return {"log_probs": found.log_probs, "entropy": found.entropy} | dict(zip(names, gradients, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    serving = (
        contextlib.nullcontext
        if DEVICE.type == "cuda"
        else importlib.import_module("interpreter").serving_cpu
    )
    for name, capture in (
        ("HuggingFaceTB/SmolLM2-135M-Instruct", heads.capture),
        ("openai-community/gpt2", heads.capture),
        ("FacebookAI/xlm-roberta-base", capture_masked),
    ):
        sample = capture(name, read_text(args.text), args.tokens, DEVICE).to(DEVICE, torch.bfloat16)
        with serving(), mock.patch.object(dispatch, "dense_blocks", wraps=dispatch.dense_blocks) as dense:
            ours = results(logitless.linear_log_probs, sample, method="screened")
            halves = [sample._replace(hidden=sample.hidden[i::2], labels=sample.labels[i::2]) for i in (0, 1)]
            rebatched = [
                logitless.linear_log_probs(*x[:3], bias=x.bias, method="screened")[0] for x in halves
            ]
        stock, truth = (results(reference.log_probs, x) for x in (sample, sample.to(DEVICE, torch.float32)))
        print(f"{name}{' (the guard chose the dense engine)' if dense.called else ''}")
        for key, exact in truth.items():
            errors = relative_error(ours[key], exact), relative_error(stock[key], exact)
            print("  {:9}  ours {:.3%}  stock {:.3%}".format(key, *errors))
        moved = torch.stack(rebatched, 1).flatten() - ours["log_probs"]
        print(f"  rebatching moves log_probs by {moved.square().mean().sqrt():.5f}", flush=True)


if __name__ == "__main__":
    main()
