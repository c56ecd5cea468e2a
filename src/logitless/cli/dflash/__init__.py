"""Train, pack and check drafters for speculative decoding."""

import argparse

from logitless.cli.discovery import modules_with


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for name, module in modules_with("add_arguments", __name__).items():
        action = actions.add_parser(name, help=module.__doc__, description=module.__doc__)
        action.add_argument("target", metavar="TARGET", help="the model to draft for: a folder or a Hub name")
        module.add_arguments(action)
        action.set_defaults(action=module.run)


def run(args: argparse.Namespace) -> int:
    return args.action(args)
