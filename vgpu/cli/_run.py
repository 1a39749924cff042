"""Run an unchanged CUDA program on virtual cards.

Options go before the script, and all that follows it is the script's own. Its
child Python processes get the cards too.

examples:
  vgpu run train.py --epochs 1
  vgpu run --card t4 --memory 2GiB -m mypackage.train
  vgpu run --gpus 2 torchrun --nproc-per-node 2 train.py
  vgpu run --ram 4GiB --spill-dir . generate.py

exit status:
  the program's own, once it has started
  1    the bridge to torch could not be built: see `vgpu doctor`
  2    bad input
  126  the command could not be started
"""

import argparse
import os
import signal
from typing import NoReturn

from vgpu import _activation
from vgpu.bridge._build import find_or_build
from vgpu.cli import _options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> NoReturn:
    machine, command = _options.machine(arguments), _options.command(arguments)
    find_or_build()  # here, rather than in the middle of the program
    _activation.export_to_children(machine)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which the command would inherit
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(command[0], command)  # so that its streams, signals and exit status are this process's
    except OSError as error:
        parser: argparse.ArgumentParser = arguments.parser
        parser.exit(126, f"vgpu run: error: cannot run {command[0]}: {error.strerror}\n")
