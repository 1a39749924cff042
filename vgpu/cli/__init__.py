"""The `vgpu` command."""

import argparse
import sys

from vgpu.bridge._build import BridgeError
from vgpu.cli import _cards, _demo, _doctor, _fit, _replay, _run


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vgpu", description="A virtual GPU for PyTorch, for machines that have none.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in (
        ("run", _run),
        ("fit", _fit),
        ("replay", _replay),
        ("cards", _cards),
        ("doctor", _doctor),
        ("demo", _demo),
    ):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except BridgeError as error:
        print(f"vgpu: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
