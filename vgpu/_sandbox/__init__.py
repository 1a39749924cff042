"""Runs a command in a private view of the file system, so that it cannot change a real file. Never imports torch.

    vgpu fit ── supervisor ── guard ── the script and its children

The guard has the kernel protect the files, in one of the ways of `guard.WAYS`. The supervisor cleans up.
"""

import os
import signal
from multiprocessing.connection import Pipe
from pathlib import Path

from vgpu._sandbox.guard import Script
from vgpu._sandbox.linux import Unavailable
from vgpu._sandbox.run_folder import RunFolder
from vgpu._sandbox.supervisor import Outcome, supervise

__all__ = ["Outcome", "Sandbox", "Unavailable"]

# A terminal or a batch system sends these to a whole group. The supervisor and the guard must go on.
_SHIELDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP, signal.SIGTTOU}


class Sandbox:
    """Leaving the `with` block, or dying in it, ends all of the command's processes and removes what they wrote.

    Writes to the `kept` paths are real. With "/" among them, nothing is protected.
    """

    def __init__(self, parent_folder: Path, kept: list[str]) -> None:
        self._kept = [os.path.realpath(path) for path in kept]
        self._run_folder = RunFolder(parent_folder)
        self.shared = self._run_folder.shared
        self._ours, self._theirs = Pipe()
        self._supervisor = 0

    def __enter__(self) -> "Sandbox":
        return self

    def run(self, command: list[str], environment: dict[str, str], stdout: int = 1) -> Outcome:
        """Once only. Raises Unavailable before it starts the command, or OSError if that cannot be started."""
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _SHIELDED)
        try:
            self._supervisor = os.fork()
            if not self._supervisor:
                self._ours.close()
                supervise(
                    Script(command, environment, stdout, set(blocked)), self._kept, self._run_folder, self._theirs
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self._theirs.close()
        try:
            answer: Outcome | Exception = self._ours.recv()
        except EOFError:  # the supervisor was killed, and the script with it
            return Outcome(-signal.SIGKILL, [], [])
        if isinstance(answer, Exception):
            raise answer
        return answer

    def __exit__(self, *_: object) -> None:
        self._ours.close()
        if self._supervisor:
            os.waitpid(self._supervisor, 0)
        self._run_folder.remove()
