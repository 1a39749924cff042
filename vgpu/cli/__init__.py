"""A virtual GPU for PyTorch, for machines that have none.

`vgpu COMMAND --help` gives a command's options and exit statuses. To run tests
on the cards, use `pytest --vgpu`.

examples:
  vgpu run train.py                 # with a virtual A100
  vgpu fit --card rtx4090 train.py  # would it fit?
  vgpu replay memory.pickle         # where did a real card's memory go?
"""

import argparse
import importlib
import sys
from typing import Any

from vgpu.bridge._sources import BridgeError

_COMMANDS = ("run", "fit", "replay", "cards", "doctor", "demo")


def _help(docstring: str | None) -> dict[str, Any]:
    """A command's module has its help as its docstring: the first line before the options, and the rest after."""
    summary, _, rest = (docstring or "").partition("\n\n")
    return {"description": summary, "epilog": rest, "formatter_class": argparse.RawDescriptionHelpFormatter}


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="vgpu", **_help(__doc__))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [name for name in _COMMANDS if words[:1] == [name]] or _COMMANDS:  # importing them all takes time
        module = importlib.import_module(f"vgpu.cli._{name}")
        texts = _help(module.__doc__)
        command = commands.add_parser(name, help=texts["description"], **texts)
        module.add_arguments(command)
        command.set_defaults(run=module.run, fault_status=getattr(module, "FAULT_STATUS", 1))
    if not words:
        parser.exit(2, parser.format_help())
    return parser.parse_args(words)


def main(argv: list[str] | None = None) -> int:
    fault_status = 1
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        fault_status = arguments.fault_status  # for some commands, 1 is a verdict
        status: int = arguments.run(arguments)
    except BridgeError as error:
        print(f"vgpu: error: {error}", file=sys.stderr)
        return fault_status
    except KeyboardInterrupt:
        return 130
    except Exception:
        sys.excepthook(*sys.exc_info())
        return fault_status
    return status
