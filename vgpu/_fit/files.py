"""Keeps a forecast from harming the user's files, since what it would save is uncomputed or cut short.

A file that had contents before the run is never changed: writes go to a shadow, which later reads see, and removing
or renaming it does nothing. A new file is made for real, but a new checkpoint is removed when the run ends.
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
from types import ModuleType
from typing import Any

import torch
from wrapt import register_post_import_hook

from vgpu._backend.libraries.safetensors_files import replace_everywhere
from vgpu._fit.job import Job

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_APPEND
_CHANGES = {"os.remove": (0,), "os.rename": (0, 1), "os.truncate": (0,)}  # audit events, with their paths' positions

_open, _os_open = io.open, os.open


class Files:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.kept: set[str] = set()  # the user's files that the script tried to change
        self._checkpoints: set[str] = set()
        self._moved: set[str] = set()  # where the script thinks that it put one of the user's
        self._saving = threading.local()

    def _resolve(self, path: Any) -> str | None:
        return os.path.realpath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None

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
        return stat.S_ISREG(found.st_mode) and found.st_size > 0 and is_older and not path.endswith(".pyc")

    def _shadow(self, path: str) -> str:
        return str(self._job.shadows / hashlib.sha256(os.fsencode(path)).hexdigest())

    def for_writing(self, path: Any, keeps_contents: bool = False) -> Any:
        real = self._resolve(path)
        if real is None or os.path.isdir(real):
            return path
        if not self._is_users(real):
            if getattr(self._saving, "now", False):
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
        if path not in self._checkpoints:
            self._checkpoints.add(path)
            with _open(self._job.leftovers, "a") as leftovers:
                print(json.dumps(path), file=leftovers)

    @contextlib.contextmanager
    def saving(self, target: Any) -> Iterator[Any]:
        """Where a checkpoint goes, given its path or an open file."""
        self._saving.now = True
        try:
            self.for_writing(getattr(target, "name", None) if hasattr(target, "write") else None)
            yield self.for_writing(target)
        finally:
            self._saving.now = False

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
        @functools.wraps(remove)
        def remove_unless_users(path: Any, *args: Any, **kwargs: Any) -> None:
            real = self._resolve(path) if kwargs.get("dir_fd") is None else None
            if real is not None and self._is_users(real):
                self.kept.add(real)
            elif real not in self._moved or os.path.lexists(path):
                remove(path, *args, **kwargs)

        return remove_unless_users

    def renaming(self, rename: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(rename)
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

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Refuses what gets past the functions above."""
        positions = (0,) if event == "open" and arguments[2] & _WRITES else _CHANGES.get(event, ())
        if event == "open" and arguments[2] & os.O_EXCL:
            return
        for path in (arguments[position] for position in positions):
            # A name that is relative to a folder's descriptor comes from rmtree, which was checked as a whole.
            if not (event == "os.remove" and arguments[1] >= 0) and self._is_users(self._resolve(path)):
                raise PermissionError(f"vgpu fit does not let a script change {os.fsdecode(path)}: use `vgpu run`")


def _guard_saver(files: Files, save: Callable[..., Any], position: int, keyword: str) -> Any:
    @functools.wraps(save)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        by_position = len(args) > position
        with files.saving(args[position] if by_position else kwargs.get(keyword)) as target:
            if by_position:
                return save(*args[:position], target, *args[position + 1 :], **kwargs)
            return save(*args, **{**kwargs, keyword: target})

    return guarded


def install(job: Job) -> Files:
    files = Files(job)
    builtins.open = io.open = files.open
    os.open = files.os_open
    os.remove = os.unlink = files.removing(os.remove)
    shutil.rmtree = files.removing(shutil.rmtree)  # type: ignore[assignment]
    os.rename, os.replace = files.renaming(os.rename), files.renaming(os.replace)
    sys.addaudithook(files.audit)

    # These write from native code.
    replace_everywhere(torch.save, _guard_saver(files, torch.save, 1, "f"))
    replace_everywhere(torch.jit.save, _guard_saver(files, torch.jit.save, 1, "f"))
    scripted: Any = torch._C.ScriptModule
    scripted.save = _guard_saver(files, scripted.save, 1, "filename")

    def guard_safetensors(module: ModuleType) -> None:
        replace_everywhere(module.save_file, _guard_saver(files, module.save_file, 1, "filename"))

    def guard_hdf5(h5py: ModuleType) -> None:
        start = h5py.File.__init__

        def guarded(self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
            start(self, name if mode == "r" else files.for_writing(name, mode != "w"), mode, *args, **kwargs)

        h5py.File.__init__ = guarded

    register_post_import_hook(guard_safetensors, "safetensors.torch")
    register_post_import_hook(guard_safetensors, "safetensors.numpy")
    register_post_import_hook(guard_hdf5, "h5py")
    return files
