"""Learn whether a job fits a card, without its arithmetic or its memory.

Options go before the script, and all that follows it is the script's own.
Ops on tensors over 1 MiB only make results of the right shapes, so what the
script prints is not real. It sees a private copy of the file system: no real
file changes, and all that it writes is discarded, but for downloads and
compilers' caches. Only CPU tensors cost RAM: build a large model under
`with torch.device("cuda")`.

With --gpus N, a distributed script runs alone as rank 0 of N: start it without
torchrun. Any other script gets N cards, up to 16, and the report is of the
fullest.

examples:
  vgpu fit --card rtx4090 train.py --batch-size 8
  vgpu fit --steps 50 --html report.html --keep data/cache train.py
  vgpu fit --gpus 64 --card h100 --json train_fsdp.py

exit status:
  0    it fits
  1    it does not fit
  2    bad input, or the report could not be written
  3    no verdict: the script failed, used no card, or was stopped before its
       memory had settled; or there is no bridge, or no way to protect files
  130  interrupted
"""

import argparse
import json
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import NoReturn

from vgpu import _activation, _machine
from vgpu._fit import runner, summary
from vgpu._fit.job import Job
from vgpu._report.report import NO_VERDICT
from vgpu._sandbox import Unavailable
from vgpu.bridge._build import find_or_build
from vgpu.bridge._sources import BridgeError
from vgpu.cli import _options, _output

FAULT_STATUS = NO_VERDICT

_CARDS_IN_A_NODE = 8
_MOST_RANKS = 1 << 16


class _Ended(Exception):
    """By a signal to this command."""


def _kept_path(name: str) -> str:
    if not name:
        raise argparse.ArgumentTypeError("the path is empty")
    return os.path.expanduser(name)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps", metavar="N", type=int, help="optimizer steps to run (default: until memory has settled, or 20)"
    )
    parser.add_argument("--compute", action="store_true", help="do all the arithmetic, so that every shape is real")
    parser.add_argument(
        "--keep",
        metavar="PATH",
        type=_kept_path,
        action="append",
        default=[],
        help="let the script's writes to this file or folder through; may be repeated",
    )
    _output.add_arguments(parser)
    _options.add_arguments(parser)


def _end(number: int, _: object) -> NoReturn:
    raise _Ended(f"it was ended by signal {number} ({signal.strsignal(number)}), so there is no forecast.")


def _fail(arguments: argparse.Namespace, complaint: str) -> int:
    _output.complain(f"vgpu fit: {complaint}")
    fields = {**dict.fromkeys(("fits", "peak_allocated", "peak_reserved")), "ended": "cut_short", "error": complaint}
    return _output.emit(json.dumps(fields), NO_VERDICT) if arguments.json else NO_VERDICT


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps is not None and arguments.steps < 1:
        arguments.parser.error(f"--steps must be 1 or more, not {arguments.steps}")
    if complaint := _output.objection(arguments.html):
        return _output.refuse(complaint)
    ranks = 1 if arguments.gpus is None else arguments.gpus
    if not 1 <= ranks <= _MOST_RANKS:
        arguments.parser.error(f"--gpus must be from 1 to {_MOST_RANKS}, not {ranks}")
    if ranks > _machine.MAX_GPUS:
        arguments.gpus = _CARDS_IN_A_NODE
    machine, command = _options.machine(arguments), _options.command(arguments)
    title = shlex.join(command[1:] if command[0] == sys.executable else [Path(command[0]).name, *command[1:]])
    job = Job(title, arguments.steps, arguments.compute, ranks, progress=os.isatty(2))
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _end)
    try:
        find_or_build()
        _activation.export_to_children(machine)
        result = runner.run(command, machine, job, arguments.keep, stdout=2 if arguments.json else 1)
    except (BridgeError, _Ended) as error:
        return _fail(arguments, str(error))
    except Unavailable as error:
        return _fail(
            arguments,
            f"the script was not started, because this system gives no way to protect your files from it ({error}). "
            "Allow user namespaces or Landlock, or pass --keep / to run it unprotected.",
        )
    except OSError as error:
        return _output.refuse(f"cannot run {command[0]}: {error}")
    complaint = summary.failure(result)
    if ranks > machine.gpus and not result.joined_group:
        limit = f"--gpus {ranks} needs torch.distributed. A plain script gets at most {_machine.MAX_GPUS} cards."
        return _fail(arguments, f"{complaint} {limit}") if complaint else _output.refuse(limit)
    return _fail(arguments, complaint) if complaint else _output.show(summary.fullest(result), arguments)
