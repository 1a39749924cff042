"""Learn whether a job fits a card, without doing its arithmetic or needing its memory."""

import argparse
import contextlib
import dataclasses
import json
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from vgpu import _activation, _machine
from vgpu._fit.job import Job
from vgpu._report import output
from vgpu._report.report import SCRIPT_FAILED
from vgpu.bridge._build import find_or_build
from vgpu.cli import _options

if TYPE_CHECKING:
    from vgpu._report.report import Report

_CARDS_IN_A_NODE = 8
_MOST_RANKS = 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module | -c code | command) [arguments]"
    parser.add_argument(
        "--steps", metavar="N", type=int, help="optimizer steps to run (default: until the peak settles)"
    )
    parser.add_argument("--compute", action="store_true", help="do all the arithmetic, so that every shape is real")
    output.add_arguments(parser)
    _options.add_arguments(parser)
    parser.epilog = (
        "With --gpus N, a distributed script runs as one rank of N. The exit status is 0 if it fits, 1 if it does "
        "not, 2 for bad input, and 3 if the script failed."
    )


def _as_first_rank(ranks: int, cards: int) -> dict[str, str]:
    """What torchrun would set. Nothing listens at the address."""
    numbers = {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": cards}
    return {name: str(value) for name, value in {**numbers, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}.items()}


def _run_script(command: list[str], environment: dict[str, str], quiet: bool) -> int:
    with subprocess.Popen(command, env={**os.environ, **environment}, stdout=sys.stderr if quiet else None) as script:
        signal.signal(signal.SIGTERM, lambda *_: script.terminate())
        return script.wait()


def _remove_checkpoints(job: Job) -> None:
    for line in job.leftovers.read_text().splitlines():
        path = Path(json.loads(line))
        with contextlib.suppress(OSError):
            if path.is_file():
                path.unlink()
            elif path.is_dir() and all(inner.lstat().st_mtime_ns >= job.started for inner in path.rglob("*")):
                shutil.rmtree(path)


def _fullest(reports: list["Report"]) -> "Report":
    report = max(reports, key=lambda each: (each.verdict.fits is False, each.peak_reserved))
    others = [f"This is the fullest of the {len(reports)} cards that were used."] if len(reports) > 1 else []
    return dataclasses.replace(report, notes=[*report.notes, *others])


def _fail(arguments: argparse.Namespace, complaint: str) -> int:
    print(f"vgpu fit: {complaint}", file=sys.stderr)
    if arguments.json:
        print(json.dumps({"fits": None, "peak_allocated": None, "peak_reserved": None, "error": complaint}))
    return SCRIPT_FAILED


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps is not None and arguments.steps < 1:
        arguments.parser.error(f"--steps must be 1 or more, not {arguments.steps}")
    ranks = 1 if arguments.gpus is None else arguments.gpus
    if not 1 <= ranks <= _MOST_RANKS:
        arguments.parser.error(f"--gpus must be from 1 to {_MOST_RANKS}, not {ranks}")
    if ranks > _machine.MAX_GPUS:
        arguments.gpus = _CARDS_IN_A_NODE
    machine, command = _options.machine(arguments), _options.command(arguments)
    find_or_build()
    _activation.bequeath(machine._replace(unlimited=True))
    title = shlex.join(command[1:] if command[0] == sys.executable else [Path(command[0]).name, *command[1:]])
    with tempfile.TemporaryDirectory(prefix="vgpu-fit-") as folder:
        started = os.stat(folder).st_ctime_ns
        job = Job(
            os.path.realpath(folder), started, title, arguments.steps, arguments.compute, ranks, sys.stderr.isatty()
        )
        for made in (job.reports, job.shadows):
            made.mkdir()
        job.leftovers.touch()
        environment = job.environment() | (_as_first_rank(ranks, machine.gpus) if ranks > 1 else {})
        try:
            status = _run_script(command, environment, quiet=arguments.json)
        except OSError as error:
            return output.refuse(f"cannot run {command[0]}: {error.strerror}")
        finally:
            _remove_checkpoints(job)
        reports = [report for path in job.reports.iterdir() for report in pickle.loads(path.read_bytes())]
    if status:
        how = f"exit status {status}" if status > 0 else f"signal {signal.Signals(-status).name}"
        hint = "" if arguments.compute else " If it needs the real values of large tensors, pass --compute."
        return _fail(arguments, f"the script failed, with {how}, so there is no forecast.{hint}")
    if not reports:
        return _fail(arguments, "the script put no tensor on a card, so there is nothing to forecast.")
    return output.show(_fullest(reports), arguments)
