"""Run an unchanged CUDA program on virtual cards."""

import argparse
import os
import signal

from vgpu import _activation
from vgpu.bridge._build import find_or_build
from vgpu.cli import _options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module | -c code | command) [arguments]"
    _options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    machine, command = _options.machine(arguments), _options.command(arguments)
    find_or_build()  # here, rather than in the middle of the program
    _activation.bequeath(machine)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which the command would inherit
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(command[0], command)  # so that its streams, signals and exit status are this process's
    except OSError as error:
        arguments.parser.exit(126, f"vgpu run: error: cannot run {command[0]}: {error.strerror}\n")
    return 126
