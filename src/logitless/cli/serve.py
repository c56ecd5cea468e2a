"""Serve a patched model on this computer alone, with transformers' OpenAI-compatible server."""

import argparse
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from logitless.cli.generate import add_model, patched_model
from logitless.cli.loading import load_tokenizer, readable
from logitless.cli.options import at_least, chosen_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--port", type=at_least(1, most=65535), default=8000, help="(default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    from transformers.utils.import_utils import is_serve_available

    if not is_serve_available():
        raise ValueError("this command needs logitless's `serve` extra")
    from logitless.integrations.serving import LOOPBACK, serve

    # Whatever can be refused is refused before the weights load.
    chosen_device(args.device)
    try:
        socket.create_server((LOOPBACK, args.port)).close()
    except OSError as error:
        raise ValueError(f"cannot listen on --port {args.port}: {error}") from error
    load_tokenizer(args.model)
    with readable(args.model) as source:
        if source != args.model:  # the server reads the folder that requests name
            raise ValueError(f"{args.model} has a byte-order mark or CR line ends: save it as plain UTF-8")
    with suppress(KeyboardInterrupt):
        serve(args.model, partial(_load, args=args), args.port)
    return 0


def _load(name: str, args: argparse.Namespace) -> Any:
    model, report = patched_model(name, args)
    print(report, file=sys.stderr, flush=True)
    generate = model.generate

    def counted(*inputs: Any, **options: Any) -> Any:
        try:
            return generate(*inputs, **options)
        finally:
            print("logitless:", *report.generate_lines(), file=sys.stderr, flush=True)

    model.generate = counted
    return model
