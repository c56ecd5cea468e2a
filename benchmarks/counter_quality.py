"""Held-out loss of counter experts beside dense ones and ternary ones with a master copy.

python benchmarks/counter_quality.py [--steps N] [--text FILE] RUN [RUN ...]

A run is a method and its settings, such as counter,lr=0.01 or dense,experts=2,lr=0.003,seed=1. All train the
same byte-level transformer on the same batches; only the experts differ. On a GPU each step is a CUDA graph,
and several runs share the card on streams of their own.
"""

import argparse
import json
import math
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from logitless.bench.counter_models import dense_experts
from logitless.bench.text import read_text
from logitless.counter import CounterExperts, CounterOptimizer
from logitless.counter.layers import DenseMatrix

HEADS, LAYERS, TOP_K, CONTEXT = 4, 4, 2, 128
# `lr` is the experts' rate, and `rest_lr` that of every other parameter.
SETTINGS = {"lr": 3e-3, "rest_lr": 4e-3, "experts": 28, "dim": 128, "gain": 0.7, "seed": 0}
LAYER_OPTIONS, RULE_OPTIONS = (
    ("gain", "ticks"),
    ("scale_lr", "beta", "eps", "bias_correction", "weight_decay"),
)


class MasterTernary(DenseMatrix):
    """BitNet b1.58 with a scale a row: rounded in the products, while the gradient goes to the master."""

    def dense(self, dtype: torch.dtype) -> Tensor:
        scale = self.weight.abs().mean(-1, keepdim=True)
        return (self.weight / scale).round_().clamp_(-1, 1).mul_(scale).to(dtype)


def make_experts(method: str, count: int, dim: int, **options: float) -> nn.Module:
    if method == "counter":
        return CounterExperts(count, dim, dim * 3 // 2, **options)
    experts = dense_experts(count, dim, dim * 3 // 2)
    kind = {"dense": DenseMatrix, "ternary": MasterTernary}[method]
    gain = options["gain"]
    experts.up, experts.down = (kind(stack.weight.detach() * gain) for stack in (experts.up, experts.down))
    return experts


class Block(nn.Module):
    def __init__(self, experts: nn.Module, dim: int) -> None:
        super().__init__()
        self.qkv, self.mix = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)
        self.router, self.experts = nn.Linear(dim, experts.num_experts, bias=False), experts

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the loss that balances the experts."""
        qkv = (
            self.qkv(functional.rms_norm(x, x.shape[-1:]))
            .unflatten(-1, (3, HEADS, -1))
            .permute(2, 0, 3, 1, 4)
        )
        x = x + self.mix(
            functional.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2)
        )
        normed = functional.rms_norm(x, x.shape[-1:])
        shares = self.router(normed).softmax(-1, dtype=torch.float32)
        best, choices = shares.topk(TOP_K, sorted=False)
        load = torch.zeros_like(shares).scatter_(-1, choices, 1 / TOP_K).mean((0, 1))
        balance = len(load) * (load * shares.mean((0, 1))).sum()
        return x + self.experts(normed, choices, best / best.sum(-1, keepdim=True)), balance


class Run:
    def __init__(self, text: str, data: Tensor, steps: int, batch: int) -> None:
        method, *pairs = text.split(",")
        settings = SETTINGS | {name: json.loads(value) for name, value in (pair.split("=") for pair in pairs)}
        if unknown := settings.keys() - {*SETTINGS, *LAYER_OPTIONS, *RULE_OPTIONS}:
            raise ValueError(f"{text} has unknown settings: {', '.join(unknown)}")
        layer, rule = (
            {n: settings[n] for n in names if n in settings} for names in (LAYER_OPTIONS, RULE_OPTIONS)
        )
        self.name, self.data, device, dim = text, data, data.device, settings["dim"]
        torch.manual_seed(settings["seed"])
        with device:
            self.starts = torch.randint(len(data) - CONTEXT, (steps, batch, 1))
            self.window, self.position = torch.arange(CONTEXT + 1), torch.zeros(1, dtype=torch.long)
            self.losses, progress = torch.zeros(steps), torch.arange(1, steps + 1) / steps
            # A warm-up of 5%, and then a cosine to zero.
            factor = (progress * 20).clamp(max=1) * (1 + (math.pi * progress).cos()) / 2
            self.schedule = factor[:, None] * torch.tensor([settings["lr"], settings["rest_lr"]])
            self.rates = self.schedule[0].clone()
            self.model = nn.ModuleDict(
                {
                    "bytes": nn.Embedding(256, dim),
                    "places": nn.Embedding(CONTEXT, dim),
                    "head": nn.Linear(dim, 256),
                }
            )
            self.model.blocks = nn.ModuleList(
                Block(make_experts(method, settings["experts"], dim, **layer), dim) for _ in range(LAYERS)
            )
        named = dict(self.model.named_parameters())
        self.experts = [named.pop(name) for name in list(named) if ".experts." in name]
        groups = [
            {"params": self.experts, "lr": self.rates[0]} | rule,
            {"params": [*named.values()], "lr": self.rates[1]},
        ]
        self.optimizer = CounterOptimizer(groups, betas=(0.9, 0.95), capturable=data.is_cuda)
        self.stream = torch.cuda.Stream() if data.is_cuda else None

    def loss(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        model, balance = self.model, 0
        with torch.autocast(windows.device.type, torch.bfloat16, cache_enabled=False):
            x = (model.bytes(windows[:, :-1]) + model.places.weight).bfloat16()
            for block in model.blocks:
                x, own = block(x)
                balance = balance + own
            logits = model.head(functional.rms_norm(x, x.shape[-1:]))
        return functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten()), balance

    def step(self) -> None:
        self.rates.copy_(self.schedule[self.position][0])
        loss, balance = self.loss(self.data[self.starts[self.position][0] + self.window].long())
        (loss + 0.01 * balance).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.index_copy_(0, self.position, loss.detach()[None])
        self.position += 1

    def on_stream(self) -> nullcontext | torch.cuda.StreamContext:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def start(self) -> None:
        """Take the first step, and on a GPU capture the later ones."""
        if self.stream:
            torch.cuda.synchronize()
        with self.on_stream():
            self.step()
        if self.stream:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self.stream):
                self.step()
            self.step = graph.replay

    def finish(self) -> None:
        with self.on_stream():
            for _ in range(len(self.losses) - 1):
                self.step()
        if self.stream:
            self.stream.synchronize()

    @torch.no_grad()
    def result(self, held_out: Tensor) -> dict[str, object]:
        losses = torch.stack([self.loss(windows.long())[0] for windows in held_out.split(512)])
        stored = [x for block in self.model.blocks for x in block.experts.state_dict().values()]
        moments = [x for parameter in self.experts for x in self.optimizer.state[parameter].values()]
        return {
            "run": self.name,
            "held-out bits a byte": round(losses.mean().item() / math.log(2), 4),
            "training bits a byte": round(self.losses[-100:].mean().item() / math.log(2), 4),
            "experts' MB": round(sum(x.nbytes for x in stored + moments) / 1e6, 2),
            "skipped steps": self.optimizer.nonfinite_steps,
        }


def corpus(path: Path | None) -> tuple[Tensor, Tensor]:
    """Training bytes, and up to 2,048 windows from the twentieth of the 8 KiB pieces that is held out."""
    if path:
        text = read_text(path).encode()
    else:
        root = Path(sysconfig.get_path("stdlib"))
        folders = [x for x in sorted(root.iterdir()) if not x.name.endswith("-packages") and x.name != "test"]
        files = [
            *sorted(root.glob("*.py")),
            *(x for folder in folders for x in sorted(folder.glob("**/*.py"))),
        ]
        text = b"".join(map(Path.read_bytes, files))
    if len(text) < 2 * 8192:
        raise ValueError("the text must have at least 16 KiB")
    pieces = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, 8192, 8192)
    held = torch.arange(len(pieces)) % 20 == 0
    windows = pieces[held].unfold(1, CONTEXT + 1, CONTEXT).flatten(0, 1)
    chosen = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))[:2048]
    return pieces[~held].flatten(), windows[chosen]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--batch", type=int, default=32, help=f"sequences of {CONTEXT} bytes")
    parser.add_argument("--together", type=int, default=6, help="runs that share the card")
    parser.add_argument("--text", type=Path, help="(default: the sources of Python's standard library)")
    args = parser.parse_args()
    data, held_out = (x.to("cuda" if torch.cuda.is_available() else "cpu") for x in corpus(args.text))
    print(f"{len(data):,} training bytes, {args.steps * args.batch * CONTEXT:,} seen by each run", flush=True)
    prepare = partial(Run, data=data, steps=args.steps, batch=args.batch)
    for first in range(0, len(args.runs), args.together):
        runs = [*map(prepare, args.runs[first : first + args.together])]
        for run in runs:
            run.start()
        with ThreadPoolExecutor(len(runs)) as threads:
            list(threads.map(Run.finish, runs))
        for run in runs:
            print(json.dumps(run.result(held_out)), flush=True)


if __name__ == "__main__":
    main()
