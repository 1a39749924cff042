"""Keeps a forecast from harming the user's files, since what it would save is uncomputed or cut short.

A file that had contents before the run is never changed: writes go to a shadow, which later reads see, and removing
or renaming it does nothing. A new file is made for real, but a new checkpoint is removed when the run ends.

It is installed as Python starts, before the script can bind any of these functions, and so never imports torch.
"""

import builtins
import contextlib
import functools
import hashlib
import io
import json
import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from vgpu._fit.job import Job, current

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_APPEND
_CHANGES = {"os.remove": (0,), "os.rename": (0, 1), "os.truncate": (0,)}  # audit events, with their paths' positions

_open, _os_open = io.open, os.open


def _like(original: Callable[..., Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A built-in function does not become a method when a class keeps it, so its replacement must not either."""
    return lambda replacement: functools.update_wrapper(functools.partial(replacement), original)


class Files:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.kept: set[str] = set()  # the user's files that the script tried to change
        self._users: set[str] = set()  # those found so far, whatever happens to their times later
        self._made: set[str | None] = set()  # folders and links
        self._checkpoints: set[str] = set()
        self._moved: set[str] = set()  # where the script thinks that it put one of the user's
        self._saving = threading.local()

    def _resolve(self, path: Any) -> str | None:
        return os.path.realpath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None

    def _is_users(self, path: str | None) -> bool:
        if path is None or path.startswith(("/proc/", "/sys/", "/dev/shm/", self._job.folder)):
            return False
        if path in self._users:
            return True
        try:
            found = os.stat(path)
        except (OSError, ValueError):
            return False
        if stat.S_ISDIR(found.st_mode):
            return any(self._is_users(os.path.join(top, name)) for top, _, names in os.walk(path) for name in names)
        is_older = found.st_ctime_ns <= self._job.started and path not in self._checkpoints
        if stat.S_ISREG(found.st_mode) and found.st_size > 0 and is_older and not path.endswith(".pyc"):
            self._users.add(path)
        return path in self._users

    def _shadow(self, path: str) -> str:
        return str(self._job.shadows / hashlib.sha256(os.fsencode(path)).hexdigest())

    def for_writing(self, path: Any, keeps_contents: bool = False) -> Any:
        real = self._resolve(path)
        if real is None or os.path.isdir(real):
            return path
        if not self._is_users(real):
            if getattr(self._saving, "now", False):
                if os.path.dirname(real) in self._made:  # or a later run might resume from what is left of it
                    self._note_checkpoint(os.path.dirname(real))
                self._note_checkpoint(real)
            return path
        self.kept.add(real)
        if keeps_contents and not os.path.exists(self._shadow(real)):
            with _open(real, "rb") as source, _open(self._shadow(real), "wb") as target:
                shutil.copyfileobj(source, target)
        return self._shadow(real)

    def _for_reading(self, path: Any) -> Any:
        real = self._resolve(path) if self.kept else None
        return self._shadow(real) if real in self.kept and os.path.isfile(self._shadow(real)) else path

    def _note_checkpoint(self, path: str) -> None:
        if path not in self._checkpoints and not path.startswith("/dev/"):
            self._checkpoints.add(path)
            with _open(self._job.leftovers, "a") as leftovers:
                print(json.dumps(path), file=leftovers)

    @contextlib.contextmanager
    def saving(self, target: Any) -> Iterator[Any]:
        """Where a checkpoint goes, given its path or an open file."""
        outer, self._saving.now = getattr(self._saving, "now", False), True
        try:
            self.for_writing(getattr(target, "name", None) if hasattr(target, "write") else None)
            yield self.for_writing(target)
        finally:
            self._saving.now = outer

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = isinstance(mode, str) and set(mode) & set("wa+") and "x" not in mode
        file = self.for_writing(file, keeps_contents="w" not in mode) if writes else self._for_reading(file)
        return _open(file, mode, *args, **kwargs)

    def os_open(self, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if flags & _WRITES and not flags & os.O_EXCL and kwargs.get("dir_fd") is None:
            keeps_contents = not flags & os.O_TRUNC
            target = self.for_writing(path, keeps_contents)
            return _os_open(target, flags if target is path else flags | os.O_CREAT, *args, **kwargs)
        return _os_open(path, flags, *args, **kwargs)

    def removing(self, remove: Callable[..., None]) -> Callable[..., None]:
        @_like(remove)
        def remove_unless_users(path: Any, *args: Any, **kwargs: Any) -> None:
            real = self._resolve(path) if kwargs.get("dir_fd") is None else None
            if real is not None and self._is_users(real):
                self.kept.add(real)
            elif real not in self._moved or os.path.lexists(path):
                remove(path, *args, **kwargs)

        return remove_unless_users

    def renaming(self, rename: Callable[..., None]) -> Callable[..., None]:
        @_like(rename)
        def rename_unless_users(src: Any, dst: Any, **kwargs: Any) -> None:
            source, target = self._resolve(src), self._resolve(dst)
            if source is None or target is None or any(kwargs.values()):
                return rename(src, dst, **kwargs)
            if self._is_users(source) or (source in self._moved and not os.path.lexists(source)):
                self.kept.add(source)
                return self._moved.add(target)
            if self._is_users(target):
                self.kept.add(target)
                shutil.rmtree(self._shadow(target), ignore_errors=True)
                shutil.move(src, self._shadow(target))
                return None
            rename(src, dst)
            for path in [path for path in self._checkpoints if f"{path}/".startswith(f"{source}/")]:
                self._note_checkpoint(target + path.removeprefix(source))
            return None

        return rename_unless_users

    def copying(self, copy: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(copy)
        def copy_and_note(src: Any, dst: Any, **kwargs: Any) -> Any:
            is_checkpoint = self._resolve(src) in self._checkpoints or self._for_reading(src) is not src
            with self.saving(dst) if is_checkpoint else contextlib.nullcontext():
                return copy(src, dst, **kwargs)

        return copy_and_note

    def making(self, make: Callable[..., None], position: int) -> Callable[..., None]:
        """What the script thinks that it removed is still there."""

        @_like(make)
        def make_unless_kept(*args: Any, **kwargs: Any) -> None:
            if position and args:
                self._is_users(self._resolve(args[0]))  # a new link changes its ctime
            path = self._resolve(args[position]) if len(args) > position else None
            try:
                make(*args, **kwargs)
                self._made.add(path)
            except FileExistsError:
                if not any(f"{path}/".startswith(f"{kept}/") for kept in self.kept):
                    raise

        return make_unless_kept

    def stamping(self, stamp: Callable[..., None]) -> Callable[..., None]:
        @_like(stamp)
        def stamp_unless_users(path: Any, *args: Any, **kwargs: Any) -> None:
            real = self._resolve(path)
            if real is None or not (os.path.isfile(real) and self._is_users(real)):
                stamp(path, *args, **kwargs)

        for abilities in (os.supports_follow_symlinks, os.supports_dir_fd, os.supports_fd):
            if stamp in abilities:
                abilities.add(stamp_unless_users)
        return stamp_unless_users

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Refuses what gets past the functions above."""
        positions = (0,) if event == "open" and arguments[2] & _WRITES else _CHANGES.get(event, ())
        if event == "open" and arguments[2] & os.O_EXCL:
            return
        for path in (arguments[position] for position in positions):
            # A name that is relative to a folder's descriptor comes from rmtree, which was checked as a whole.
            if not (event == "os.remove" and arguments[1] >= 0) and self._is_users(self._resolve(path)):
                raise PermissionError(f"vgpu fit does not let a script change {os.fsdecode(path)}: use `vgpu run`")


@functools.cache
def install() -> Files:
    files = Files(current())
    builtins.open = io.open = files.open
    os.open = files.os_open
    os.remove = os.unlink = files.removing(os.remove)
    shutil.rmtree = files.removing(shutil.rmtree)  # type: ignore[assignment]
    shutil.copyfile = files.copying(shutil.copyfile)  # type: ignore[assignment]
    os.rename, os.replace = files.renaming(os.rename), files.renaming(os.replace)
    os.mkdir, os.symlink, os.link = files.making(os.mkdir, 0), files.making(os.symlink, 1), files.making(os.link, 1)
    os.chmod, os.utime = files.stamping(os.chmod), files.stamping(os.utime)
    sys.addaudithook(files.audit)
    return files
