"""Train, pack and check drafters for speculative decoding."""

import argparse

import torch

from logitless.cli.discovery import modules_with


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for name, module in modules_with("add_arguments", __name__).items():
        action = actions.add_parser(name, help=module.__doc__, description=module.__doc__)
        action.add_argument("target", metavar="TARGET", help="the model to draft for: a folder or a Hub name")
        module.add_arguments(action)
        action.set_defaults(action=module.run)


def run(args: argparse.Namespace) -> int:
    try:
        return args.action(args)
    except torch.OutOfMemoryError as error:
        raise ValueError("out of GPU memory: lower the batch sizes, or pass --device cpu") from error
