"""Keeps a forecast from harming the user's files, since what it would save is uncomputed or cut short.

A file that had contents before the run is never changed: writes go to a shadow, which later reads see, and removing
or renaming it does nothing. A new file is made for real, but a new checkpoint is removed when the run ends.

It is installed as Python starts, before the script can bind any of these functions, and so never imports torch.
"""

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from vgpu._fit.job import Job, current
from vgpu._fit.journal import HEAD, Journal, fingerprint

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_APPEND
_CHANGES = {"os.remove": (0,), "os.rename": (0, 1), "os.truncate": (0,)}  # audit events, with their paths' positions

_open, _os_open = io.open, os.open


def _like(original: Callable[..., Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A built-in function does not become a method when a class keeps it, so its replacement must not either."""
    return lambda replacement: functools.update_wrapper(functools.partial(replacement), original)


def _resolve(path: Any) -> str | None:
    return os.path.realpath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None


class Files:
    def __init__(self, job: Job) -> None:
        self._job, self._journal = job, Journal(job)
        self._moved: set[str] = set()  # where the script thinks that it put one of the user's
        self._saving = threading.local()

    def _is_users(self, path: str | None) -> bool:
        if path is None or path.startswith(("/proc/", "/sys/", "/dev/shm/", self._job.folder)):
            return False
        try:
            found = os.stat(path)
        except (OSError, ValueError):
            return False
        if stat.S_ISDIR(found.st_mode):
            return any(self._is_users(os.path.join(top, name)) for top, _, names in os.walk(path) for name in names)
        is_older = found.st_ctime_ns <= self._job.started
        if stat.S_ISREG(found.st_mode) and found.st_size > 0 and is_older and not path.endswith(".pyc"):
            self._journal.users.add(path)
        return path in self._journal.users

    def keeps(self, path: Any) -> bool:
        """Whether a change that the script wants to make to this file or folder must be left undone."""
        real = _resolve(path)
        if real is None or not self._is_users(real):
            return False
        self._journal.kept.add(real)
        return True

    def follow(self, source: Any, target: Any, *, is_symlink: bool = False) -> None:
        """`target` is to be a copy of `source`, a link to it or its new name."""
        if (real := _resolve(source)) and _resolve(target):
            self._is_users(real)  # while its times still tell: a hard link changes them
            folder, name = os.path.split(os.fsdecode(target).rstrip("/"))
            follow = self._journal.follow_link if is_symlink else self._journal.follow
            follow(real, os.path.join(os.path.realpath(folder), name))

    def for_writing(self, path: Any, keeps_contents: bool = False) -> Any:
        real = _resolve(path)
        if real is None or os.path.isdir(real):
            return path
        if not self.keeps(real):
            self._journal.written.add(real)
            if getattr(self._saving, "now", False):
                self._journal.add_checkpoint(real)
            return path
        shadow = self._journal.shadow(real)
        if keeps_contents and not os.path.exists(shadow):
            with _open(real, "rb") as source, _open(shadow, "wb") as target:
                shutil.copyfileobj(source, target)
        return shadow

    def _for_reading(self, path: Any) -> Any:
        real = _resolve(path)
        return shadow if real and os.path.isfile(shadow := self._journal.shadow(real)) else path

    @contextlib.contextmanager
    def saving(self, target: Any) -> Iterator[Any]:
        """Where a checkpoint goes, given its path, an open file or a buffer."""
        outer, self._saving.now = getattr(self._saving, "now", False), True
        try:
            name = getattr(target, "name", None) if hasattr(target, "write") else None
            self.for_writing(f"/proc/self/fd/{name}" if isinstance(name, int) else name)
            yield self.for_writing(target)
        finally:
            self._saving.now = outer
        if isinstance(target, io.BytesIO) and not outer:  # to be written out whole, as Lightning does
            with target.getbuffer() as saved:
                if bytes(saved[:2]) == b"PK":  # not one storage of a pickle, of which there may be millions
                    self._journal.buffers.add(fingerprint(len(saved), bytes(saved[:HEAD])))

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = isinstance(mode, str) and set(mode) & set("wa+") and "x" not in mode
        file = self.for_writing(file, keeps_contents="w" not in mode) if writes else self._for_reading(file)
        return _open(file, mode, *args, **kwargs)

    def os_open(self, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if flags & _WRITES and not flags & os.O_EXCL and kwargs.get("dir_fd") is None:
            keeps_contents = not flags & os.O_TRUNC
            target = self.for_writing(path, keeps_contents)
            return _os_open(target, flags if target is path else flags | os.O_CREAT, *args, **kwargs)
        descriptor = _os_open(path, flags, *args, **kwargs)
        if flags & os.O_EXCL and flags & os.O_CREAT:  # a temporary file, which may be renamed
            self.for_writing(f"/proc/self/fd/{descriptor}")
        return descriptor

    def removing(self, remove: Callable[..., None]) -> Callable[..., None]:
        @_like(remove)
        def remove_unless_users(path: Any, *args: Any, **kwargs: Any) -> None:
            real = _resolve(path) if kwargs.get("dir_fd") is None else None
            if not self.keeps(real) and (real not in self._moved or os.path.lexists(path)):
                remove(path, *args, **kwargs)

        return remove_unless_users

    def removing_folder(self, remove: Callable[..., None]) -> Callable[..., None]:
        @_like(remove)
        def remove_if_emptied(path: Any, **kwargs: Any) -> None:
            try:
                remove(path, **kwargs)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY or kwargs.get("dir_fd") is not None:
                    raise
                if not all(_resolve(entry) in self._journal.kept for entry in list(os.scandir(path))):
                    raise
                self.keeps(path)

        return remove_if_emptied

    def renaming(self, rename: Callable[..., None]) -> Callable[..., None]:
        @_like(rename)
        def rename_unless_users(src: Any, dst: Any, **kwargs: Any) -> None:
            source, target = _resolve(src), _resolve(dst)
            if source is None or target is None or any(kwargs.values()):
                rename(src, dst, **kwargs)
            elif self.keeps(source) or (source in self._moved and not os.path.lexists(source)):
                self._moved.add(target)
            elif self.keeps(target):
                shutil.rmtree(self._journal.shadow(target), ignore_errors=True)
                shutil.move(src, self._journal.shadow(target))
            else:
                self.follow(source, dst)
                rename(src, dst)

        return rename_unless_users

    def copying(self, copy: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(copy)
        def copy_and_follow(src: Any, dst: Any, **kwargs: Any) -> Any:
            if not self._is_users(_resolve(dst)):
                self.follow(src, dst)
            return copy(src, dst, **kwargs)

        return copy_and_follow

    @contextlib.contextmanager
    def _unless_kept(self, path: Any) -> Iterator[None]:
        """What the script thinks that it removed is still there."""
        try:
            yield
        except FileExistsError:
            real = _resolve(path)
            if not any(f"{real}/".startswith(f"{kept}/") for kept in self._journal.kept):
                raise

    def making(self, make: Callable[..., None]) -> Callable[..., None]:
        @_like(make)
        def make_and_note(path: Any, *args: Any, **kwargs: Any) -> None:
            with self._unless_kept(path):
                make(path, *args, **kwargs)
                if kwargs.get("dir_fd") is None and (real := _resolve(path)):
                    self._journal.folders.add(real)

        return make_and_note

    def linking(self, link: Callable[..., None]) -> Callable[..., None]:
        @_like(link)
        def link_and_follow(src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
            self._is_users(_resolve(src))  # while its times still tell
            with self._unless_kept(dst):
                link(src, dst, *args, **kwargs)
                if not any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items()):
                    is_symlink = os.path.islink(dst)
                    self.follow(dst if is_symlink else src, dst, is_symlink=is_symlink)

        return link_and_follow

    def stamping(self, stamp: Callable[..., None]) -> Callable[..., None]:
        @_like(stamp)
        def stamp_unless_users(path: Any, *args: Any, **kwargs: Any) -> None:
            real = _resolve(path)
            if real is None or not (os.path.isfile(real) and self._is_users(real)):
                stamp(path, *args, **kwargs)

        for abilities in (os.supports_follow_symlinks, os.supports_dir_fd, os.supports_fd):
            if stamp in abilities:
                abilities.add(stamp_unless_users)
        return stamp_unless_users

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Refuses what gets past the functions above."""
        positions = (0,) if event == "open" and arguments[2] & _WRITES else _CHANGES.get(event, ())
        if positions and event == "open" and (arguments[2] & os.O_EXCL or os.path.isdir(arguments[0])):
            return  # a new file: tempfile opens its folder
        for path in (arguments[position] for position in positions):
            # A name that is relative to a folder's descriptor comes from rmtree, which was checked as a whole.
            if not (event == "os.remove" and arguments[1] >= 0) and self._is_users(_resolve(path)):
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
    os.mkdir, os.rmdir = files.making(os.mkdir), files.removing_folder(os.rmdir)
    os.symlink, os.link = files.linking(os.symlink), files.linking(os.link)
    os.chmod, os.utime = files.stamping(os.chmod), files.stamping(os.utime)
    sys.addaudithook(files.audit)
    return files
