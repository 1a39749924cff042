"""The `vgpu` command."""

import argparse
import importlib
import sys

from vgpu.bridge._build import BridgeError

_COMMANDS = ("run", "fit", "replay", "cards", "doctor", "demo")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vgpu", description="A virtual GPU for PyTorch, for machines that have none.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    words = sys.argv[1:] if argv is None else argv
    for name in [name for name in _COMMANDS if words[:1] == [name]] or _COMMANDS:  # importing them all takes time
        module = importlib.import_module(f"vgpu.cli._{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(words)
    try:
        status: int = arguments.run(arguments)
    except BridgeError as error:
        print(f"vgpu: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
