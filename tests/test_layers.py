"""Imports run one way, and `import logitless` needs only torch."""

import ast
from pathlib import Path

from machine import run_python

import logitless

PACKAGE = Path(logitless.__file__).parent
# Each may import those before it.
LAYERS = [
    "files",
    "head",
    "kernels",
    "verify",
    "loss",
    "sampling",
    "decode",
    "dflash",
    "counter",
    "integrations",
    "bench",
    "cli",
]
ECOSYSTEM = {"transformers", "peft", "trl", "accelerate"}


def imports():
    """Each (layer, file, imported module) in the package."""
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if layer[0] != "_" else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((layer, path.name, prefix + alias.name) for alias in node.names)


def test_no_layer_imports_a_later_one():
    def rank(layer):
        return LAYERS.index(layer) if layer in LAYERS else LAYERS.index("integrations")  # a public name

    own = [(*found[:2], f"{found[2]}.") for found in imports() if found[2].split(".")[0] == "logitless"]
    assert {layer for layer, *_ in own} <= set(LAYERS)
    assert [found for found in own if rank(found[2].split(".")[1]) > rank(found[0])] == []


def test_only_integrations_and_its_users_know_the_ecosystem():
    inner = LAYERS[: LAYERS.index("integrations")]
    assert [found for found in imports() if found[0] in inner and found[2].split(".")[0] in ECOSYSTEM] == []


def test_the_ops_work_with_torch_alone():
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "transformers", "safetensors", "huggingface_hub"]))
import torch, logitless
hidden, weight = torch.randn(4, 8), torch.randn(9, 8)
tokens = logitless.PackedHead(weight).sample(hidden, temperature=0).tokens
assert torch.equal(tokens, logitless.denoise(hidden, weight, temperature=1).argmax)
assert logitless.linear_cross_entropy(hidden, weight, tokens) < torch.tensor(9).log()
assert not torch.cuda.is_initialized()
"""
    assert run_python("-c", script).returncode == 0
