"""The process that outlives the command, even a killed one, to end the script's processes and remove its files."""

import contextlib
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import NamedTuple, NoReturn

from vgpu._sandbox import guard, layers, linux
from vgpu._sandbox.caches import Caches
from vgpu._sandbox.guard import Script, Task
from vgpu._sandbox.layers import Layer
from vgpu._sandbox.linux import Unavailable, is_inside
from vgpu._sandbox.run_folder import RunFolder


class Outcome(NamedTuple):
    status: int  # as in subprocess: negative for a signal
    discarded: list[str]  # the files that were written only in the view
    lost: list[str]  # for each path that was to be kept and could not be, why


def supervise(script: Script, kept: list[str], run_folder: RunFolder, command: Connection) -> NoReturn:
    """Sends the command an Outcome or an exception. The command closes its end to stop the script, or when done."""
    try:
        try:
            answer: object = _run(script, kept, run_folder, command)
        except Exception as error:
            answer = error
        with contextlib.suppress(OSError, EOFError):
            command.send(answer)
            command.recv()
        run_folder.remove()
    finally:
        os._exit(0)


def _run(script: Script, kept: list[str], run_folder: RunFolder, command: Connection) -> Outcome:
    group, caches, reasons = os.getpgrp(), Caches(), []
    os.setpgid(0, 0)  # so that a signal to the command's whole group spares this process
    linux.adopt_orphans()
    writable = [*filter(os.path.isdir, kept), str(run_folder.shared)]
    for number, way in enumerate([guard.unprotected] if "/" in kept else guard.WAYS):
        ours, theirs = Pipe(duplex=False)
        task = Task(script, run_folder.private / str(number), writable, theirs)
        task.private.mkdir()
        if not os.fork():
            command.close()
            _guard(way, task, group)
        theirs.close()
        try:
            written, ending = _listen(ours, command)
        finally:
            _end_descendants()
        if isinstance(ending, int):
            layers.unlock(run_folder.private)
            return Outcome(ending, *_keep(written, kept, caches))
        if not isinstance(ending, Unavailable):
            raise ending
        reasons.append(str(ending))
    raise Unavailable(", ".join(dict.fromkeys(reasons)))


def _guard(way: Callable[[Task], int], task: Task, group: int) -> NoReturn:
    try:
        linux.die_with_parent()
        with contextlib.suppress(PermissionError):  # the group is gone if the command was killed just now
            os.setpgid(0, group)  # the terminal's input and signals go to that group
        task.supervisor.send(os.waitstatus_to_exitcode(way(task)))
    except Unavailable as error:
        task.supervisor.send(error)
    except Exception:
        task.supervisor.send(RuntimeError(f"the sandbox failed:\n{traceback.format_exc()}"))
    finally:
        os._exit(0)


def _listen(guard: Connection, command: Connection) -> tuple[list[Layer], int | Exception]:
    written: list[Layer] = []
    with contextlib.suppress(EOFError):
        while guard in wait([guard, command]):
            if not isinstance(message := guard.recv(), Layer):
                return written, message
            written.append(message)
    return written, -signal.SIGKILL


def _end_descendants() -> None:
    """Each one that ends leaves its children to this process."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for status in Path("/proc").glob("[0-9]*/stat"):
                with contextlib.suppress(OSError):
                    if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(status.parent.name), signal.SIGKILL)
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _keep(written: list[Layer], kept: list[str], caches: Caches) -> tuple[list[str], list[str]]:
    """A kept folder that existed was written directly. Other kept paths, and new files of caches, are written now."""
    discarded, lost = [], []
    for change in [change for layer in written for change in layers.changes(layer)]:
        if any(is_inside(change.path, path) for path in kept):
            try:
                layers.make_real(change)
            except OSError as error:
                lost.append(f"{change.path}: {error.strerror}")
        elif change.path in caches and not os.path.lexists(change.path):
            with contextlib.suppress(OSError):  # it will be fetched or built again
                layers.make_real(change)
        elif not change.is_folder:
            discarded.append(change.path)
    return discarded, lost
