"""The options that describe the virtual machine, and the command that follows them."""

import argparse
import sys

from vgpu import _command_line, _machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module | -c code | command) [arguments]"
    parser.allow_abbrev = False
    parser.add_argument("--card", metavar="NAME", help="one of `vgpu cards` (default: a100, with 80 GB)")
    parser.add_argument("--gpus", metavar="N", type=int, help="how many cards (default: 1)")
    parser.add_argument("--memory", metavar="SIZE", help="each card's memory, such as 8GiB (default: the card's own)")
    parser.add_argument("--ram", metavar="SIZE", help="the most to keep in RAM (default: half of what is available)")
    parser.add_argument("--spill-dir", metavar="DIR", help="where the rest goes (default: a temporary folder)")
    parser.add_argument(
        "--compile",
        choices=_machine.COMPILE_MODES,
        help="whether torch.compile runs op by op or with Inductor (default: eager for run, inductor for fit)",
    )
    parser.add_argument(
        "--no-flash-attn", dest="flash_attn", action="store_false", default=None, help="do not supply flash_attn"
    )
    parser.add_argument(
        "--no-race-check", dest="race_check", action="store_false", default=None, help="do not look for races"
    )
    parser.add_argument(
        "--no-kernel-check",
        dest="kernel_check",
        action="store_false",
        default=None,
        help="build CUDA extensions for speed, with no checks and no lockstep",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("-c", dest="code", nargs=argparse.REMAINDER, help="run a line of code, as python -c does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script or any command, with its arguments")
    parser.set_defaults(parser=parser)


def machine(arguments: argparse.Namespace) -> _machine.Machine:
    try:
        chosen = (arguments.card, arguments.gpus, arguments.memory, arguments.ram, arguments.spill_dir)
        switches = (arguments.flash_attn, arguments.race_check, arguments.kernel_check)
        return _machine.inherited().changed(*chosen, arguments.compile, *switches)
    except (ValueError, OSError) as error:
        parser: argparse.ArgumentParser = arguments.parser
        parser.error(str(error))


def command(arguments: argparse.Namespace) -> list[str]:
    """The program to start, by its path, and its arguments."""
    parser: argparse.ArgumentParser = arguments.parser
    words: list[str] = arguments.command
    for flag, rest in (("-m", arguments.module), ("-c", arguments.code)):
        if rest:
            return [sys.executable, flag, *rest, *words]  # argparse ends `rest` at a "--"
    words = words[1:] if words[:1] == ["--"] else words
    try:
        return _command_line.resolve(words)
    except ValueError as error:
        parser.error(str(error))
