"""Where the tests run: on a CUDA GPU if there is one, and otherwise on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import torch

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")


def run_python(*arguments, stdin=None, check=True, **variables):
    """Run a fresh interpreter that can import the tests' helpers, with these environment variables."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        input=stdin,
        env=os.environ | {"PYTHONPATH": path} | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 or not check, done.stderr[-4000:]
    return done
