"""The `logitless` command."""

import argparse
import sys

import torch

from logitless.cli.discovery import modules_with


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="logitless", description="A language model's head, without the logits."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in modules_with("add_arguments", __name__).items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except ImportError as error:
        extra = ", or logitless's `transformers` extra" * (error.name in ("transformers", "safetensors"))
        print(f"logitless: {error}; install it{extra}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    except torch.OutOfMemoryError:
        print("logitless: out of GPU memory: choose smaller sizes, or pass --device cpu", file=sys.stderr)
    except (ValueError, OSError) as error:
        print(f"logitless: {error}", file=sys.stderr)
    return 2
