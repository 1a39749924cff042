"""What the two kinds of private mount namespace share."""

import contextlib
import fcntl
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from vgpu._sandbox import linux

NEW_MOUNTS, NEW_USERS, NEW_PIDS = 0x20000, 0x10000000, 0x20000000  # unshare's CLONE_NEW flags

READ_ONLY = 1
_REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 32, 1 << 12, 1 << 14, 1 << 18
_OPTIONS = {"nosuid": 2, "nodev": 4, "noexec": 8}  # a user namespace may not clear these

# The capabilities with which root could undo a mount, or reach a disk past it: CAP_DAC_READ_SEARCH, CAP_SYS_MODULE,
# CAP_SYS_RAWIO, CAP_SYS_PTRACE, CAP_SYS_ADMIN and CAP_MKNOD.
_ESCAPES = (2, 16, 17, 19, 21, 27)


class Mount(NamedTuple):
    point: str
    kind: str
    options: list[str]


def visible() -> list[Mount]:
    """The mounts that no later one hides and that this user can reach, each after the one that holds it."""
    found = []
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        fields = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
        if _mount_at(point) == fields[0]:
            found.append(Mount(point, fields[fields.index("-", 6) + 1], fields[5].split(",")))
    return sorted(found, key=lambda each: len(each.point))


def _mount_at(path: str) -> str | None:
    try:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        return Path(f"/proc/self/fdinfo/{descriptor}").read_text().partition("mnt_id:")[2].split()[0]
    finally:
        os.close(descriptor)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    linux.call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode() or None)


def bind(source: str, target: str, *, recursive: bool = False) -> None:
    mount(source, target, flags=_BIND | _RECURSIVE * recursive)


def make_read_only(target: str, options: list[str]) -> None:
    mount("", target, flags=_REMOUNT | _BIND | READ_ONLY | sum(_OPTIONS.get(option, 0) for option in options))


def make_private() -> None:
    """No mount passes between this namespace and the machine's, in either direction."""
    mount("", "/", flags=_RECURSIVE | _PRIVATE)


def close_ways_out(working_folder: str) -> None:
    """The current folder and a file on stdin still belong to the mounts that they were opened on."""
    os.chdir(working_folder)
    with contextlib.suppress(OSError):  # stdin may be closed, or a file that has no name
        if stat.S_ISREG(os.fstat(0).st_mode) and fcntl.fcntl(0, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            again = os.open(os.readlink("/proc/self/fd/0"), os.O_RDONLY)
            os.lseek(again, os.lseek(0, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(again, 0)
    for capability in _ESCAPES:
        linux.drop_capability(capability)
