"""Learn whether a job fits a card, without its arithmetic or its memory.

Options go before the script, and all that follows it is the script's own.
Ops on tensors over 1 MiB only make results of the right shapes, so what the
script prints is not real. Its writes to files that were there before go to
temporary copies, and its new checkpoints are removed. Only CPU tensors cost
RAM: build a large model under `with torch.device("cuda")`.

With --gpus N, a distributed script runs alone as rank 0 of N: start it without
torchrun. Any other script gets N cards, and the report is of the fullest.

examples:
  vgpu fit --card rtx4090 train.py --batch-size 8
  vgpu fit --steps 50 --html report.html train.py
  vgpu fit --gpus 64 --card h100 --json train_fsdp.py

exit status:
  0    it fits
  1    it does not fit
  2    bad input
  3    no forecast: the script failed or used no card, or there is no bridge
  130  interrupted
"""

import argparse
import dataclasses
import json
import os
import pickle
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from vgpu import _activation, _machine
from vgpu._fit import commands
from vgpu._fit.job import Job
from vgpu._fit.journal import Journal
from vgpu._report import output
from vgpu._report.report import SCRIPT_FAILED, Report
from vgpu.bridge._build import BridgeError, find_or_build
from vgpu.cli import _options

_CARDS_IN_A_NODE = 8
_MOST_RANKS = 1 << 16
_MOST_FILES = 10  # that a note names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps", metavar="N", type=int, help="optimizer steps to run (default: until the peak holds for 3, or 20)"
    )
    parser.add_argument("--compute", action="store_true", help="do all the arithmetic, so that every shape is real")
    output.add_arguments(parser)
    _options.add_arguments(parser)


def _as_first_rank(ranks: int, cards: int) -> dict[str, str]:
    """What torchrun would set. Nothing listens at the address."""
    numbers = {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": cards}
    return {name: str(value) for name, value in {**numbers, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}.items()}


def _run_script(command: list[str], environment: dict[str, str], quiet: bool) -> int:
    with subprocess.Popen(command, env={**os.environ, **environment}, stdout=sys.stderr if quiet else None) as script:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: script.terminate())
        try:
            return script.wait()
        except KeyboardInterrupt:  # the script might catch its own, and save a checkpoint after ours are removed
            script.kill()
            script.wait()
            raise


def _notes_on_files(journal: Journal) -> list[str]:
    def some(paths: list[str]) -> str:
        names = [path.removeprefix(here) for path in paths[:_MOST_FILES]]
        return ", ".join(names) + (f" and {len(paths) - len(names)} more" if len(paths) > len(names) else "")

    here = os.path.join(os.getcwd(), "")
    new = [path for path in journal.written if path.startswith(here) and "/." not in path[len(here) - 1 :]]
    lists = {
        "These were left as they were": list(journal.kept),
        "These new files remain, and may hold results that are not real": list(filter(os.path.isfile, new)),
    }
    return [f"{text}: {some(paths)}." for text, paths in lists.items() if paths]


def _fullest(reports: list[Report], notes: list[str]) -> Report:
    report = max(reports, key=lambda each: (each.verdict.fits is False, each.peak_reserved))
    if len(reports) > 1:
        notes = [f"This is the fullest of the {len(reports)} cards that were used. Each process has its own.", *notes]
    return dataclasses.replace(report, notes=[*report.notes, *notes])


def _complaint(status: int, compute: bool) -> str:
    how = f"exit status {status}" if status > 0 else f"signal {-status} ({signal.strsignal(-status)})"
    hint = " If it needs the real values of large tensors, pass --compute." if status > 0 and not compute else ""
    if status == -signal.SIGKILL:
        hint = ' If this machine ran out of RAM, build the model under `with torch.device("cuda")`.'
    return f"the script failed, with {how}, so there is no forecast.{hint}"


def _fail(arguments: argparse.Namespace, complaint: str) -> int:
    print(f"vgpu fit: {complaint}", file=sys.stderr)
    if arguments.json:
        print(json.dumps({"fits": None, "peak_allocated": None, "peak_reserved": None, "error": complaint}))
    return SCRIPT_FAILED


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps is not None and arguments.steps < 1:
        arguments.parser.error(f"--steps must be 1 or more, not {arguments.steps}")
    if (page := arguments.html) and page.is_file() and page.stat().st_size and page.suffix not in (".html", ".htm"):
        arguments.parser.error(f"--html would overwrite {page.name}. Give the page a name of its own")
    ranks = 1 if arguments.gpus is None else arguments.gpus
    if not 1 <= ranks <= _MOST_RANKS:
        arguments.parser.error(f"--gpus must be from 1 to {_MOST_RANKS}, not {ranks}")
    if ranks > _machine.MAX_GPUS:
        arguments.gpus = _CARDS_IN_A_NODE
    machine, command = _options.machine(arguments), _options.command(arguments)
    try:
        find_or_build()
    except BridgeError as error:  # the other commands' status for it would say that the job does not fit
        return _fail(arguments, str(error))
    _activation.bequeath(machine._replace(unlimited=True))
    title = shlex.join(command[1:] if command[0] == sys.executable else [Path(command[0]).name, *command[1:]])
    with tempfile.TemporaryDirectory(prefix="vgpu-fit-") as folder:
        started = os.stat(folder).st_ctime_ns
        job = Job(
            os.path.realpath(folder), started, title, arguments.steps, arguments.compute, ranks, sys.stderr.isatty()
        )
        journal = Journal(job)
        journal.begin()
        job.reports.mkdir()
        environment = job.environment() | commands.install(job)
        environment |= _as_first_rank(ranks, machine.gpus) if ranks > 1 else {}
        try:
            status = _run_script(command, environment, quiet=arguments.json)
        except OSError as error:
            return output.refuse(f"cannot run {command[0]}: {error.strerror}")
        finally:
            journal.remove_checkpoints()
        notes = _notes_on_files(journal)
        reports = [report for path in job.reports.iterdir() for report in pickle.loads(path.read_bytes())]
    if status:
        return _fail(arguments, _complaint(status, arguments.compute))
    if not reports:
        return _fail(arguments, "the script put no tensor on a card, so there is nothing to forecast.")
    return output.show(_fullest(reports, notes), arguments)
