"""Does the screened loss train as well as stock under AdamW, in and out of domain? Needs a GPU.

Trains a four-layer GPT from scratch on the installed packages' Python source, with a tied and an untied
head and three seeds, and reports the held-out loss on code and on prose.

    python benchmarks/train_parity.py --tokenizer tokenizer.json --prose news.txt
"""

import argparse
import itertools
import math
import multiprocessing
import random
import statistics
import sysconfig
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

import logitless
from logitless.loss import dispatch, reference

VOCAB, DIM, HEADS, LAYERS, LENGTH, BATCH = 49152, 512, 8, 4, 512, 16
SEEDS = range(3)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.RMSNorm(DIM), nn.Linear(DIM, 3 * DIM, bias=False))
        self.mix = nn.Linear(DIM, DIM, bias=False)
        self.feed = nn.Sequential(
            nn.RMSNorm(DIM),
            nn.Linear(DIM, 4 * DIM, bias=False),
            nn.GELU(),
            nn.Linear(4 * DIM, DIM, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.attend(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Model(nn.Module):
    def __init__(self, tied: bool) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(VOCAB, DIM) * 0.02)
        self.positions = nn.Parameter(torch.randn(LENGTH, DIM) * 0.02)
        self.head = self.embedding if tied else nn.Parameter(torch.randn(VOCAB, DIM) * 0.02)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.RMSNorm(DIM))

    def forward(self, ids: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return self.layers(F.embedding(ids, self.embedding) + self.positions).flatten(0, 1).bfloat16()


def loss_function(arm: str) -> Callable[..., Tensor]:
    if arm == "stock":
        return torch.compile(reference.cross_entropy, dynamic=False)  # the same bfloat16 logits, sooner
    return partial(logitless.linear_cross_entropy, method=arm)


def train(texts: list[Tensor], steps: int, arm: str, tied: bool, seed: int) -> tuple[float, float, int]:
    """The held-out losses, and how many steps used the dense engine."""
    training, *held_out = (text.cuda() for text in texts)
    torch.manual_seed(seed)
    with torch.device("cuda"):
        model, loss = Model(tied), loss_function(arm)
        starts = torch.randint(len(training) - LENGTH, (steps, BATCH, 1))
        offsets = torch.arange(LENGTH + 1)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    with mock.patch.object(dispatch, "dense_blocks", wraps=dispatch.dense_blocks) as dense:
        for step in range(steps):
            decay = 0.525 + 0.475 * math.cos(math.pi * step / steps)
            optimizer.param_groups[0]["lr"] = 1.5e-3 * min((step + 1) / 100, decay)
            ids = training[starts[step] + offsets]
            loss(model(ids[:, :-1]), model.head.bfloat16(), ids[:, 1:].flatten()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    code, prose = (evaluate(model, text) for text in held_out)
    return code, prose, dense.call_count


@torch.no_grad()
def evaluate(model: Model, text: Tensor) -> float:
    rows = text.unfold(0, LENGTH + 1, LENGTH + 1)[:256]
    total = sum(
        reference.cross_entropy(model(ids[:, :-1]).float(), model.head, ids[:, 1:].flatten(), reduction="sum")
        for ids in rows.split(4)
    )
    return float(total) / (len(rows) * LENGTH)


def read_texts(tokenizer_file: Path, prose_file: Path) -> list[Tensor]:
    """Token ids of the training code, the held-out code and the prose."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    files = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(0).shuffle(files)
    code = [file.read_text("utf-8", errors="ignore")[:20000] for file in files[:5000]]
    groups = (code[200:], code[:200], [prose_file.read_text("utf-8")])
    return [
        torch.cat([torch.tensor(e.ids).long() for e in tokenizer.encode_batch_fast(group)])
        for group in groups
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", type=Path, required=True, help="SmolLM2's tokenizer.json")
    parser.add_argument("--prose", type=Path, required=True, help="UTF-8 text that is not code")
    parser.add_argument(
        "--arms", nargs="+", default=["stock", "screened"], choices=["stock", *dispatch.METHODS]
    )
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--workers", type=int, default=6, help="runs that share the GPU")
    args = parser.parse_args()

    texts = read_texts(args.tokenizer, args.prose)
    print(f"{len(texts[0])} training tokens", flush=True)
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        runs = {
            (arm, tied): [pool.submit(train, texts, args.steps, arm, tied, seed) for seed in SEEDS]
            for arm, tied in itertools.product(args.arms, (False, True))
        }
        for (arm, tied), futures in runs.items():
            *losses, dense_steps = zip(*(future.result() for future in futures), strict=True)
            code, prose = (f"{statistics.mean(x):.3f} ({' '.join(f'{y:.3f}' for y in x)})" for x in losses)
            print(
                f"{arm:9} tied={tied!s:5}  code {code}  prose {prose}  dense steps {dense_steps}", flush=True
            )


if __name__ == "__main__":
    main()
