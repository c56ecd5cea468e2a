"""Scripts run as a user runs them, on CPU ranks that talk over loopback."""

import sys

from machine import run_python


def run_on_cpu(*arguments):
    """What the process printed. It must succeed."""
    return run_python(
        *arguments,
        OMP_NUM_THREADS="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    ).stdout


def torchrun(ranks, *arguments):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run_on_cpu("-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}", *arguments)
