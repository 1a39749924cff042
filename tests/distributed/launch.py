"""Starts programs on virtual cards. A launch takes seconds, so one program makes many checks and reports each."""

import atexit
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.helpers import ROOT

PROGRAMS = Path(__file__).parent / "programs"


def free_port():
    """It stays bound, so that no other socket is given it. A store can listen there, as both allow reuse."""
    reservation = socket.socket()
    atexit.register(reservation.close)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation.getsockname()[1]


def torchrun(ranks, *options, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", ranks, *address, *options]


def program(name):
    return ["-m", f"tests.distributed.programs.{name}"]


@contextlib.contextmanager
def started(*arguments, env=None):
    """`vgpu run` with these arguments."""
    process = subprocess.Popen(
        [sys.executable, "-m", "vgpu", "run", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=ROOT,
        env={
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONFAULTHANDLER": "1",
            **(env or {}),
        },
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to its ranks
            process.communicate()


def wait_for(process):
    """Returns its output. If it hangs, the test fails with the stack of every thread of every rank."""
    try:
        return process.communicate(timeout=300)[0]
    except subprocess.TimeoutExpired:
        for stuck in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                stuck.send_signal(signal.SIGABRT)
        pytest.fail("It hung.\n" + process.communicate(timeout=30)[0], pytrace=False)


def output_of(process, status=0):
    output = wait_for(process)
    assert process.returncode == status, output
    return output


def run(*arguments, env=None):
    with started(*arguments, env=env) as process:
        return output_of(process)


def checks_of(name):
    return re.findall(r"^def check_(\w+)", (PROGRAMS / f"{name}.py").read_text(), re.MULTILINE)


def run_checks(folder, name, ranks, *options, env=None):
    """Returns a function that fails if a check did not pass on every rank."""
    with started("--gpus", ranks, *options, *torchrun(ranks), *program(name), folder, env=env) as process:
        output = wait_for(process)

    def verify(check):
        for rank in range(ranks):
            path = folder / f"{rank}.json"
            verdict = json.loads(path.read_text() if path.exists() else "{}").get(check, f"it never ended:\n{output}")
            if verdict is not None:
                pytest.fail(f"on rank {rank}, {verdict}", pytrace=False)

    verify.status, verify.output = process.returncode, output
    return verify
