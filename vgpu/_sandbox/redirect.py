"""Gives a traced script the shadow tree's view, by changing the paths in its system calls.

The files' safety does not rest on this: the tracer can write only where the script can. The exception is what Landlock
does not guard, so a call that changes a mode, an owner or a time never proceeds with the script's own path.
"""

import ctypes
import errno
import functools
import os
import socket
import stat
import struct

from vgpu._sandbox import calls
from vgpu._sandbox.calls import Operand, Use
from vgpu._sandbox.shadow import Place, Shadow
from vgpu._sandbox.tracer import Thread

_CURRENT_FOLDER = -100  # AT_FDCWD
_UNIX_FAMILY, _LONGEST_ADDRESS = struct.pack("H", socket.AF_UNIX), 107
_CREATES, _WRITES = os.O_CREAT | os.O_WRONLY | os.O_TRUNC, os.O_WRONLY | os.O_RDWR | os.O_TRUNC


class _Ignored(Exception):
    """The call is to succeed and do nothing."""


class Redirect:
    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow

    def __call__(self, thread: Thread) -> None:
        try:
            if thread.name in calls.WITH_FILES:
                thread.proceed(self._paths(thread))
            elif thread.name in calls.WITH_SOCKETS:
                thread.proceed(self._address(thread))
            else:
                self._tell_current_folder(thread)
        except _Ignored:
            thread.answer(0)
        except OSError as error:
            thread.answer(-(error.errno or errno.EIO))
        except OverflowError:  # from an address that is not one
            thread.answer(-errno.EFAULT)

    def _paths(self, thread: Thread) -> dict[int, int | bytes]:
        operands = calls.WITH_FILES[thread.name]
        replaced: dict[int, int | bytes] = {}
        sides = set()
        for operand in operands:
            address = 0 if operand.path is None else thread.argument(operand.path)
            if operand.path is None or not (given := thread.read_path(address) if address else ""):
                self._check_descriptor(thread, operand)
                continue
            actual = self._actual(thread, operand, given)
            sides.add(self._shadow.holds(actual) if not actual.startswith("/proc/") else None)
            if actual != given or operand.use is Use.CHANGE:
                replaced[operand.path] = os.fsencode(actual)
        if sides >= {True, False}:  # a stub must not leave the shadow tree. Programs then copy, as between disks.
            raise OSError(errno.EXDEV, "")
        return replaced

    def _check_descriptor(self, thread: Thread, operand: Operand) -> None:
        """A file that is open for reading is the real one, and Landlock would let its mode change."""
        if operand.use is Use.CHANGE and operand.descriptor is not None:
            link = _link_to_start(thread, operand)
            if not os.path.lexists(link):
                raise OSError(errno.EBADF, "")
            actual = os.readlink(link)
            is_real = actual.startswith("/") and not self._shadow.holds(actual) and os.stat(link).st_nlink
            if is_real and not self._shadow.find(actual, False, thread.number).is_passed:
                raise _Ignored

    def _absolute(self, thread: Thread, operand: Operand, path: str) -> str:
        return path if path[0] == "/" else f"{os.readlink(_link_to_start(thread, operand))}/{path}"

    def _actual(self, thread: Thread, operand: Operand, given: str) -> str:
        shadow, use, follows = self._shadow, operand.use, operand.follows
        flags = None if operand.flags is None else thread.argument(operand.flags)
        if use is Use.OPEN:
            flags = _CREATES if flags is None else flags
            follows = not flags & (os.O_NOFOLLOW | (os.O_EXCL if flags & os.O_CREAT else 0))
        elif flags:
            follows = bool(flags & calls.AT_SYMLINK_FOLLOW or (follows and not flags & calls.AT_SYMLINK_NOFOLLOW))
        path = self._absolute(thread, operand, given)
        slash = "/" if path.endswith("/") else ""  # which says that it must be a folder
        follows |= bool(slash) and use not in (Use.CREATE, Use.REMOVE)
        place = shadow.find(path.rstrip("/") or "/", follows, thread.number)
        if use is Use.OPEN:
            assert flags is not None
            return self._to_open(place, flags) + slash
        if use is Use.EXECUTE and _is_same_file(path, place.actual):
            return given  # a script with a #! line gets this path as its name
        if use is Use.REMOVE:
            if given.rstrip("/").rpartition("/")[2] in (".", ".."):
                raise OSError(errno.EINVAL, "")
            if place.kind == stat.S_IFDIR:
                shadow.copy_up(place)  # its stub is empty, whatever the real folder holds
            actual = shadow.entry_to_change(place)
            shadow.forget()
            return actual + slash
        if use is Use.CREATE and place.kind is None:
            return shadow.entry_to_change(place) + slash
        if use in (Use.CHANGE, Use.LINK):
            if place.kind is None:
                raise OSError(errno.ENOENT, "")
            return shadow.copy_up(place) + slash
        return place.actual + slash

    def _to_open(self, place: Place, flags: int) -> str:
        if place.kind is None:
            return self._shadow.entry_to_change(place) if flags & os.O_CREAT else place.actual
        is_refused = flags & os.O_CREAT and flags & os.O_EXCL
        is_temporary = place.kind == stat.S_IFDIR and flags & os.O_TMPFILE == os.O_TMPFILE
        if is_temporary or (place.kind == stat.S_IFREG and flags & _WRITES and not is_refused):
            if not (place.kind == stat.S_IFDIR or os.access(place.actual, os.W_OK) or _is_read_only(place.actual)):
                raise OSError(errno.EACCES, "")
            return self._shadow.copy_up(place, keep_contents=not flags & os.O_TRUNC)
        return place.actual

    def _address(self, thread: Thread) -> dict[int, int | bytes]:
        address = thread.read(thread.argument(1), min(thread.argument(2) & 0xFFFFFFFF, 2 + _LONGEST_ADDRESS + 1))
        given = os.fsdecode(address[2:].partition(b"\0")[0])
        if address[:2] != _UNIX_FAMILY or not given:
            return {}
        use = calls.WITH_SOCKETS[thread.name]
        actual = self._actual(thread, Operand(use, 1, follows=use is Use.READ), given)
        if len(os.fsencode(actual)) > _LONGEST_ADDRESS:
            folder, name = os.path.split(actual)
            actual = f"{_short_name(folder, os.stat(folder).st_ino)}/{name}"
        address = _UNIX_FAMILY + os.fsencode(actual)
        return {} if actual == given else {1: address, 2: len(address)}

    def _tell_current_folder(self, thread: Thread) -> None:
        actual = os.readlink(f"/proc/{thread.number}/cwd")
        if not self._shadow.holds(actual) or actual.endswith(" (deleted)"):
            return thread.proceed({})
        path = os.fsencode(self._shadow.in_view(actual)) + b"\0"
        if len(path) > thread.argument(1):
            raise OSError(errno.ERANGE, "")
        thread.write(thread.argument(0), path)
        thread.answer(len(path))


def _link_to_start(thread: Thread, operand: Operand) -> str:
    number = _CURRENT_FOLDER if operand.descriptor is None else ctypes.c_int(thread.argument(operand.descriptor)).value
    return f"/proc/{thread.number}/{'cwd' if number == _CURRENT_FOLDER else f'fd/{number}'}"


def _is_same_file(path: str, other: str) -> bool:
    return os.path.exists(path) and os.path.exists(other) and os.path.samefile(path, other)


def _is_read_only(path: str) -> bool:
    """In the user namespace every real mount is, so `access` cannot tell who may write."""
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


@functools.cache
def _short_name(folder: str, inode: int) -> str:
    """For a socket's address, which has room for a short path only. The inode tells a folder that was made anew."""
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}"
