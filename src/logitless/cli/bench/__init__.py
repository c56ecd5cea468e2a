"""Time an op beside its floor and the installed peers."""

import argparse

from logitless.cli.discovery import modules_with


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ops = parser.add_subparsers(required=True, metavar="OP")
    for module in modules_with("add_ops", __name__).values():
        module.add_ops(ops)


def run(args: argparse.Namespace) -> int:
    return args.bench(args)
