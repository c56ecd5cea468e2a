"""Real heads for benchmarks: captured from a model, stored, and lifted to larger shapes."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.files import write_tensors


class Sample(NamedTuple):
    """A head with hidden states that reached it, and their labels."""

    hidden: Tensor
    weight: Tensor
    labels: Tensor
    bias: Tensor | None = None

    def to(self, device: torch.device, dtype: torch.dtype) -> "Sample":
        bias = None if self.bias is None else self.bias.to(device, dtype)
        return Sample(
            self.hidden.to(device, dtype), self.weight.to(device, dtype), self.labels.to(device), bias
        )


@torch.no_grad()
def capture(model_name: str, text: str, tokens: int, device: torch.device) -> Sample:
    """Run a causal model over passages spread evenly through `text`, and keep what enters its head."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, use_safetensors=True)
    head = model.to(device).eval().get_output_embeddings()
    ids = torch.tensor(
        AutoTokenizer.from_pretrained(model_name)(text, verbose=False)["input_ids"], device=device
    )
    length = min(tokens, 1024, getattr(model.config, "max_position_embeddings", 1024))
    if len(ids) <= length:
        raise ValueError(f"the text has {len(ids)} tokens, and a passage needs {length + 1}")
    starts = torch.linspace(0, len(ids) - length - 1, -(-tokens // length)).long().tolist()
    hidden: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0][0])):
        for start in starts:
            model(ids[None, start : start + length], use_cache=False)
    labels = torch.cat([ids[start + 1 : start + length + 1] for start in starts])
    bias = None if head.bias is None else head.bias.detach()
    return Sample(torch.cat(hidden)[:tokens], head.weight.detach(), labels[:tokens], bias)


def save(sample: Sample, path: Path) -> None:
    """Write a safetensors file, with the head as int8 `codes` and a `scale` for each row."""
    scale = sample.weight.float().abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    codes = (sample.weight / scale).round().to(torch.int8)
    tensors = {"hidden": sample.hidden.bfloat16(), "labels": sample.labels, "codes": codes, "scale": scale}
    write_tensors(path, tensors if sample.bias is None else tensors | {"bias": sample.bias})


def load(path: Path) -> Sample:
    """Read what `save` wrote, or a file with a plain `weight` in place of `codes` and `scale`."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        tensors = load_file(path)
        weight = tensors["weight"] if "weight" in tensors else tensors["codes"] * tensors["scale"].view(-1, 1)
        sample = Sample(tensors["hidden"], weight, tensors["labels"].long(), tensors.get("bias"))
    except SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from error
    except KeyError as error:
        raise ValueError(f"{path} is not a captured head: it has no tensor {error}") from error
    if weight.ndim != 2 or sample.hidden.shape != (sample.labels.numel(), weight.shape[1]):
        raise ValueError(f"{path} must hold hidden [tokens, dim], labels [tokens] and a head [vocab, dim]")
    if sample.bias is not None and sample.bias.shape != weight.shape[:1]:
        raise ValueError(f"{path} has a bias of {tuple(sample.bias.shape)} for {len(weight)} entries")
    if ((sample.labels < 0) | (sample.labels >= len(weight))).any():
        raise ValueError(f"{path} has a label outside its vocabulary of {len(weight)} entries")
    return sample


def lift(sample: Sample, tokens: int, dim: int, vocab: int) -> Sample:
    """The same distributions at another shape, in float32.

    A smaller vocabulary keeps the labels and the likeliest entries. In a larger one, new entries mix two
    from the less likely half, and all are shuffled. A rotation widens both operands, and tokens repeat.
    Rotating spreads rounding errors more evenly than a real head of that width would: time on lifted heads,
    and judge accuracy on real ones.
    """
    hidden, weight, labels, bias = sample.to(sample.hidden.device, torch.float32)
    (real_vocab, real_dim), device = weight.shape, weight.device
    if dim < real_dim or vocab < len(labels.unique()):
        raise ValueError(f"a head of {real_dim}x{real_vocab} cannot be lifted to the smaller {dim}x{vocab}")
    generator = torch.Generator(device).manual_seed(0)
    if vocab != real_vocab:
        mass = torch.stack(
            [F.linear(part, weight, bias).softmax(1).sum(0) for part in hidden.split(512)]
        ).sum(0)
    if vocab < real_vocab:
        kept = mass.index_fill(0, labels, torch.inf).topk(vocab).indices.sort().values
        weight, bias, labels = (
            weight[kept],
            None if bias is None else bias[kept],
            torch.searchsorted(kept, labels),
        )
    if vocab > real_vocab:
        rare = mass.argsort()[: real_vocab // 2]
        parents = rare[torch.randint(len(rare), (2, vocab - real_vocab), generator=generator, device=device)]
        order = torch.randperm(vocab, generator=generator, device=device)

        def extended(rows: Tensor) -> Tensor:
            mean = rows[rare].mean(0)
            return torch.cat([rows, mean + (rows[parents] - mean).sum(0) / 2**0.5])[order]

        weight, bias, labels = (
            extended(weight),
            None if bias is None else extended(bias),
            order.argsort()[labels],
        )
    if dim > real_dim:
        rotation = torch.linalg.qr(torch.randn(dim, real_dim, generator=generator, device=device)).Q.T
        hidden, weight = hidden @ rotation, weight @ rotation
    rows = torch.arange(tokens, device=device) % len(hidden)
    return Sample(hidden[rows], weight, labels[rows], bias)


def flat(tokens: int, dim: int, vocab: int, *, device: torch.device) -> Sample:
    """A freshly initialised head, whose softmax is nearly uniform."""
    generator = torch.Generator(device).manual_seed(0)
    hidden, weight = (torch.randn(rows, dim, generator=generator, device=device) for rows in (tokens, vocab))
    return Sample(
        hidden, weight.mul_(0.02), torch.randint(vocab, (tokens,), generator=generator, device=device)
    )
