"""The ways to protect files, best first. Each runs in its own process, which starts the script and waits for it."""

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

from vgpu._sandbox import linux, overlays, read_only, seccomp, tracer
from vgpu._sandbox.layers import Layer
from vgpu._sandbox.linux import Unavailable
from vgpu._sandbox.redirect import Redirect
from vgpu._sandbox.shadow import Shadow

_NO_VIEW = (
    "vgpu fit: ptrace is not allowed here, so the script's writes cannot be redirected. They will be refused, but for "
    "those to its temporary folder and to folders given with --keep."
)


class Script(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    stdout: int  # a descriptor
    blocked_signals: set[int]


class Task(NamedTuple):
    script: Script
    private: Path  # an empty folder, for the view's changes
    writable: list[str]  # folders and files whose changes are real
    supervisor: Connection  # is sent each Layer, and then the exit status or an exception


def _execute(task: Task, prepare: Callable[[], None] = lambda: None) -> NoReturn:
    script = task.script
    try:
        linux.die_with_parent()
        if script.stdout != 1:
            os.dup2(script.stdout, 1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which the script would inherit
            signal.signal(number, signal.SIG_DFL)
        prepare()
        signal.pthread_sigmask(signal.SIG_SETMASK, script.blocked_signals)
        os.execve(script.command[0], script.command, script.environment)
    except (OSError, Unavailable) as error:
        task.supervisor.send(error)
    finally:
        os._exit(1)


def _wait_for(script: int) -> int:
    while (ended := os.wait())[0] != script:  # the others are orphans
        pass
    return ended[1]


def unprotected(task: Task) -> int:
    """Like each way below, it returns the script's wait status."""
    return _wait_for(os.fork() or _execute(task))


def in_overlays(task: Task) -> int:
    overlays.enter_namespaces()
    if first := os.fork():
        _wait_for(first)
        os._exit(0)  # that process has answered the supervisor
    linux.die_with_parent()
    for layer in overlays.enter_view(task.private, task.writable):
        task.supervisor.send(layer)
    return unprotected(task)


def _in_shadow(refuse_writes: Callable[[list[str]], bool], task: Task) -> int:
    writable = [*task.writable, *_output_files(task.script)]
    refuses_truncating = refuse_writes([str(task.private), *writable])
    reader, writer = os.pipe()

    def filter_calls() -> None:
        if os.read(reader, 1) == b"t":
            return seccomp.stop_for_tracer()
        if not refuses_truncating:
            raise Unavailable("no ptrace, and this kernel's Landlock lets a file be truncated")
        seccomp.ignore_metadata_changes()
        task.script.environment["TMPDIR"] = str(task.private)
        print(_NO_VIEW, file=sys.stderr, flush=True)

    script = os.fork() or _execute(task, filter_calls)
    try:
        tracer.attach(script)
    except OSError:
        os.write(writer, b"-")
        return _wait_for(script)
    os.umask(0)
    shadow = Shadow(str(task.private / "shadow"), writable)
    task.supervisor.send(Layer("/", shadow.root))
    os.write(writer, b"t")
    return tracer.follow(script, Redirect(shadow))


def _output_files(script: Script) -> list[str]:
    """If the user sent the script's output to files, it may open them again as /dev/stdout and /dev/stderr."""
    paths = []
    for descriptor in (script.stdout, 2):
        with contextlib.suppress(FileNotFoundError):
            paths.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return [path for path in paths if os.path.isabs(path) and os.path.isfile(path)]


WAYS: list[Callable[[Task], int]] = [
    in_overlays,
    functools.partial(_in_shadow, read_only.by_landlock),
    functools.partial(_in_shadow, read_only.by_user_namespace),
]
