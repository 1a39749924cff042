"""A run's temporary folder."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from vgpu._sandbox import layers

_PREFIX = "vgpu-fit-"


class RunFolder:
    """It stays locked while one of the run's own processes lives. A later run removes any that is not."""

    def __init__(self, parent: Path) -> None:
        _remove_abandoned(parent)
        self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).resolve()
        self._lock = os.open(self._folder, os.O_RDONLY)
        with contextlib.suppress(OSError):  # where folders cannot be locked, none is taken for abandoned either
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.private = self._folder / "layers"  # for the view's changes
        self.shared = self._folder / "shared"  # the script really writes here, and the command can read it
        self.private.mkdir()
        self.shared.mkdir()

    def remove(self) -> None:
        _remove(self._folder)
        os.close(self._lock)


def _remove(folder: Path) -> None:
    layers.unlock(folder)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}{'?' * 8}"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.geteuid() and sorted(os.listdir(descriptor)) == ["layers", "shared"]:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(folder)
