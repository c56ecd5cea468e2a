"""`denoise` beside stock bfloat16 on XLM-R's real head, at masked positions, judged by float64.

Without a GPU the Triton routes run in the interpreter: use `--passages 1`, and allow an hour.

    PYTHONPATH=tests python benchmarks/denoise_accuracy.py [--text FILE] [--passages 8] [--paths portable]
"""

import argparse
import contextlib
import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Categorical

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

from logitless.bench.denoising import stock_embeddings  # noqa: E402
from logitless.bench.text import read_text  # noqa: E402
from logitless.cli.output import print_table  # noqa: E402
from logitless.sampling import PackedHead, canvas_reference, denoise  # noqa: E402
from logitless.verify.rule import compare  # noqa: E402

MODEL = "FacebookAI/xlm-roberta-base"
SHARES = (0.15, 0.3, 0.5, 0.7, 0.9)
TEMPERATURES = (0.4, 0.6, 0.8)
PATHS = ("portable", "dense", "screened", "auto")
_PASSAGE = 128
_ENTROPY_BOUND, _CONFIDENCE = 0.1, 0.005

Canvases = dict[float, list[Tensor]]  # by masked share, each passage's hidden states at its masked positions
Outcome = tuple[Tensor, Tensor]  # entropy and soft embeddings


@torch.no_grad()
def capture(text: str, passages: int) -> tuple[Tensor, Tensor, Canvases]:
    """The head, its bias and what enters it, in bfloat16."""
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForMaskedLM.from_pretrained(MODEL)
    head, model.lm_head.decoder = model.lm_head.decoder, torch.nn.Identity()
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    starts = torch.linspace(0, len(ids) - _PASSAGE, passages * len(SHARES)).long()
    generator = torch.Generator().manual_seed(0)
    canvases: Canvases = {share: [] for share in SHARES}
    for start, share in zip(starts.tolist(), SHARES * passages, strict=True):
        passage = torch.tensor(
            [tokenizer.bos_token_id, *ids[start : start + _PASSAGE], tokenizer.eos_token_id]
        )
        masked = 1 + torch.randperm(_PASSAGE, generator=generator)[: round(share * _PASSAGE)]
        passage[masked] = tokenizer.mask_token_id
        canvases[share].append(model(passage[None]).logits[0, masked].bfloat16())
    return head.weight.detach().bfloat16(), head.bias.detach().bfloat16(), canvases


def truth_and_stock(hidden: Tensor, weight: Tensor, bias: Tensor, heats: Tensor) -> tuple[Outcome, Outcome]:
    wide, parts = weight.double(), []
    for rows, heat in zip(hidden.split(128), heats[:, None].split(128), strict=True):
        truth = Categorical(logits=F.linear(rows.double(), wide, bias.double()) / heat)
        logits = F.linear(rows, weight, bias).float() / heat
        stock = Categorical(logits=logits).entropy(), stock_embeddings(logits, weight)
        parts.append((truth.entropy(), truth.probs @ wide, *stock))
    joined = [torch.cat(column) for column in zip(*parts, strict=True)]
    return (joined[0], joined[1]), (joined[2], joined[3])


def ours(path: str, hidden: Tensor, weight: Tensor, bias: Tensor, heats: Tensor) -> Outcome:
    with contextlib.ExitStack() as stack:
        if path == "portable":
            stack.enter_context(mock.patch.dict(os.environ, LOGITLESS="0"))
        elif DEVICE.type == "cpu":
            stack.enter_context(importlib.import_module("interpreter").serving_cpu())
        screened = path in ("screened", "auto")
        head = PackedHead(weight, bits=8 if screened else 16, bias=bias, like=hidden)
        found = [
            denoise(rows, head, temperature=heat, seed=0, method=path if screened else "dense")
            for rows, heat in zip(hidden.split(256), heats.split(256), strict=True)
        ]
    return torch.cat([x.entropy for x in found]), torch.cat([x.soft_embeddings for x in found])


def decisions(entropy: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Whether each position is accepted in its passage, and whether each of many canvases is confident.

    No masked passage is confident as a whole. So the canvases are its n surest positions, for every n.
    """
    passages = entropy.double().split(list(lengths))
    accepted = [canvas_reference.accept(passage[None], _ENTROPY_BOUND)[0] for passage in passages]
    means = [x.sort().values.cumsum(0) / torch.arange(1, len(x) + 1, device=x.device) for x in passages]
    return torch.cat(accepted), torch.cat(means) < _CONFIDENCE


def judge(weight: Tensor, bias: Tensor, canvases: Canvases, paths: Sequence[str]) -> Iterator[list[str]]:
    """A row for each share and path. Every passage is judged at every temperature."""
    weight, bias = weight.to(DEVICE), bias.to(DEVICE)
    for share, passages in canvases.items():
        lengths = [len(passage) for passage in passages] * len(TEMPERATURES)
        hidden = torch.cat(passages * len(TEMPERATURES)).to(DEVICE)
        heats = torch.tensor(TEMPERATURES, device=DEVICE).repeat_interleave(sum(map(len, passages)))
        truth, stock = truth_and_stock(hidden, weight, bias, heats)
        right = decisions(truth[0], lengths)
        for path in ("stock", *paths):
            found = stock if path == "stock" else ours(path, hidden, weight, bias, heats)
            errors = [compare(*three) for three in zip(found, stock, truth, strict=True)]
            small = (found[0] - truth[0])[truth[0] < _ENTROPY_BOUND].square().mean().sqrt()
            wrong = [
                f"{(a != b).sum()} of {len(a)}"
                for a, b in zip(decisions(found[0], lengths), right, strict=True)
            ]
            verdict = "held" if all(error.passed for error in errors) else "BROKEN"
            yield [f"{share:.0%}", path, *(f"{x.error:.4%}" for x in errors), f"{small:.1e}", *wrong, verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--passages", type=int, default=8, help="for each masked share")
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=PATHS)
    args = parser.parse_args()
    errors = ("entropy error", "embedding error", "nats off, below 0.1", "accepts differ", "stops differ")
    rows = list(judge(*capture(read_text(args.text), args.passages), args.paths))
    print_table(("masked", "", *errors, "contract"), rows)


if __name__ == "__main__":
    main()
