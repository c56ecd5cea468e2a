"""Where the tests run: on a CUDA GPU if there is one, and otherwise on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import torch

TESTS = Path(__file__).parent
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")


def run_python(*arguments, stdin=None, check=True, **variables):
    """Run a fresh interpreter that can import the tests' helpers, with these environment variables."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": path}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=environment | variables, text=True, **pipes) as process:
        try:
            printed, errors = process.communicate(stdin, timeout=600)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun stop its ranks
    assert process.returncode == 0 or not check, errors[-4000:]
    return subprocess.CompletedProcess(command, process.returncode, printed, errors)
