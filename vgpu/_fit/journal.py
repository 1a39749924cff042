"""What the script's processes have done to files. It is on disk, so that they share it and it outlasts them."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from os import symlink  # as it is before the guard replaces it
from pathlib import Path

from vgpu._fit.job import Job

HEAD = 1 << 16  # the bytes of a checkpoint that its fingerprint takes in


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def fingerprint(size: int, head: bytes) -> str:
    return f"{size} {_digest(head)}"


class _Names:
    """A set of paths or other short texts, kept as a link for each."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _link(self, name: str) -> str:
        return f"{self.folder}/{_digest(os.fsencode(name))}"

    def add(self, name: str) -> None:
        with contextlib.suppress(FileExistsError):
            symlink(name, self._link(name))

    def __contains__(self, name: str | None) -> bool:
        return name is not None and os.path.lexists(self._link(name))

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(map(os.readlink, self.folder.iterdir())))


class Journal:
    def __init__(self, job: Job) -> None:
        self._started, self._shadows = job.started, Path(job.folder, "shadows")
        self.users = _Names(Path(job.folder, "users"))  # the user's files found so far, whatever their times are now
        self.kept = _Names(Path(job.folder, "kept"))  # those files, or their folders, that the script tried to change
        self.written = _Names(Path(job.folder, "written"))  # new files
        self.folders = _Names(Path(job.folder, "folders"))  # new folders
        self.checkpoints = _Names(Path(job.folder, "checkpoints"))  # new files, links and folders, to be removed
        self.buffers = _Names(Path(job.folder, "buffers"))  # fingerprints of checkpoints that were saved in memory

    def begin(self) -> None:
        for folder in (self._shadows, *(names.folder for names in vars(self).values() if isinstance(names, _Names))):
            folder.mkdir()

    def shadow(self, path: str) -> str:
        """Where writes to one of the user's files go."""
        return f"{self._shadows}/{_digest(os.fsencode(path))}"

    def add_checkpoint(self, path: str) -> None:
        if os.path.dirname(path) in self.folders:  # or a later run might resume from what is left of it
            self.checkpoints.add(os.path.dirname(path))
        self.checkpoints.add(path)

    def follow(self, source: str, target: str) -> None:
        """A copy of a new file or folder, or a new name for it, is of the same kind."""
        inner = (f"{top}/{name}" for top, folders, files in os.walk(source) for name in (*folders, *files))
        for path in (source, *inner):
            for names in (self.written, self.folders, self.checkpoints):
                if path in names:
                    names.add(target + path.removeprefix(source))
        if os.path.isfile(source) and (source in self.checkpoints or os.path.exists(self.shadow(source))):
            self.add_checkpoint(target)

    def follow_link(self, source: str, link: str) -> None:
        if source in self.checkpoints:
            self.checkpoints.add(link)

    def remove_checkpoints(self) -> None:
        for name in self.written if any(self.buffers) else ():
            if os.path.isfile(name):
                with contextlib.suppress(OSError), open(name, "rb") as file:
                    if fingerprint(os.path.getsize(name), file.read(HEAD)) in self.buffers:
                        self.add_checkpoint(name)
        for path in map(Path, self.checkpoints):
            with contextlib.suppress(OSError):
                if path.lstat().st_ctime_ns <= self._started or str(path.parent.resolve() / path.name) in self.users:
                    continue
                if path.is_symlink() or path.is_file():
                    path.unlink()
                elif path.is_dir() and all(inner.lstat().st_mtime_ns >= self._started for inner in path.rglob("*")):
                    shutil.rmtree(path)
