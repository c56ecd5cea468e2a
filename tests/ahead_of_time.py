"""Compiles kernels for GPUs that are not there.

`recording` notes each launch. The compiler cannot share a process with the interpreter,
so this file, run as a script, reads those launches as JSON and prints each build's resources.
"""

import contextlib
import importlib
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import mangle_type

from logitless.kernels.launch import Kernel
from logitless.kernels.paired import paired_operand

_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.bool: "u1",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}


def _described(value):
    """An argument as (type, what a launch would specialize on)."""
    value = getattr(value, "example", value)  # a plan's changing number
    if isinstance(value, torch.Tensor):
        return "*" + _TYPES[value.dtype], 16 if value.data_ptr() % 16 == 0 else 0
    if hasattr(value, "block_shape"):
        return f"tensordesc<{_TYPES[value.base.dtype]}{list(value.block_shape)}>".replace(" ", ""), 0
    if isinstance(value, float):
        return "fp32", 0
    if value is None:
        return "constexpr", None
    return "i32", 1 if value == 1 else 16 if value % 16 == 0 else 0


@contextlib.contextmanager
def recording():
    """Collect one description for each distinct build that the launches in this context need."""
    launches, stock_launch = [], Kernel._launch

    def noted(kernel, grid, *arguments, **keywords):
        function = kernel.function
        given = dict(zip(function.arg_names, arguments, strict=False)) | keywords
        unspecialized = getattr(function, "kwargs", vars(function))["do_not_specialize"]
        launch = {
            "module": function.fn.__module__,
            "name": function.fn.__name__,
            "arguments": {},
            "options": {},
        }
        for name, value in given.items():
            if name not in function.arg_names:
                launch["options"][name] = value
            elif name.isupper():
                launch["arguments"][name] = ("constexpr", getattr(value, "value", value))
            else:
                kind, hint = _described(value)
                hint = 0 if name in unspecialized else hint
                launch["arguments"][name] = ("constexpr", 1) if hint == 1 else (kind, hint)
        if launch not in launches:
            launches.append(launch)
        return stock_launch(kernel, grid, *arguments, **keywords)

    with mock.patch.object(Kernel, "_launch", noted):
        yield launches


def build(launch, architecture):
    kernel = getattr(importlib.import_module(launch["module"]), launch["name"]).function
    arguments = {name: launch["arguments"][name] for name in kernel.arg_names}
    constants = {name: value for name, (kind, value) in arguments.items() if kind == "constexpr"}
    if "PTX" in constants:
        constants["PTX"] = True
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (kind, hint) in enumerate(arguments.values())
        if kind != "constexpr" and hint == 16
    }
    kinds = {name: kind for name, (kind, _) in arguments.items()}
    if "PAIRED" in constants and architecture == 90:  # the interpreter ran the same source without Gluon
        described = mangle_type(paired_operand(torch.empty(128, 128, dtype=torch.int8)))
        kinds = {name: described if kind == "*i8" else kind for name, kind in kinds.items()}
        source = GluonASTSource(gluon.jit(kernel.fn), kinds, constants | {"PAIRED": True}, aligned)
    else:
        source = ASTSource(kernel, kinds, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=launch["options"])


def resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"name": binary.name, "shared": binary.metadata.shared, "registers": registers, "stack": stack}


if __name__ == "__main__":
    json.dump([resources(build(launch, int(sys.argv[1]))) for launch in json.load(sys.stdin)], sys.stdout)
