"""The Linux calls that Python 3.10's `os` lacks, and what they need to know of this processor."""

import ctypes
import os
import platform
import signal
from typing import Any, NamedTuple


class Unavailable(Exception):
    """This machine does not allow one way of protecting files. The text says why."""


class Architecture(NamedTuple):
    column: int  # in the table of numbers
    audit_code: int  # by which seccomp knows it
    argument_registers: tuple[int, ...]  # these are positions in ptrace's set of general registers
    result_register: int
    number_register: int  # where a program puts the number of the call that it wants
    running_register: int  # where the kernel keeps the number of the call in progress
    counter_register: int
    call_bytes: int  # the length of the instruction that makes a call


ARCHITECTURE = {
    "x86_64": Architecture(0, 0xC000003E, (14, 13, 12, 7, 9, 8), 10, 10, 15, 16, 2),
    "aarch64": Architecture(1, 0xC00000B7, (0, 1, 2, 3, 4, 5), 0, 8, 8, 32, 4),
}.get(platform.machine())

# Each call's number on x86-64 and on AArch64, which lacks the oldest. A lone number is the same on both.
_NUMBERS = """
    open 2 -  stat 4 -  lstat 6 -  mmap 9 222  ioctl 16 29  access 21 -  connect 42 203  bind 49 200  execve 59 221
    truncate 76 45  getcwd 79 17  chdir 80 49  rename 82 -  mkdir 83 -  rmdir 84 -  creat 85 -  link 86 -  unlink 87 -
    symlink 88 -  readlink 89 -  chmod 90 -  fchmod 91 52  chown 92 -  fchown 93 55  lchown 94 -  utime 132 -
    mknod 133 -  statfs 137 43  pivot_root 155 41  setxattr 188 5  lsetxattr 189 6  fsetxattr 190 7  getxattr 191 8
    lgetxattr 192 9  listxattr 194 11  llistxattr 195 12  removexattr 197 14  lremovexattr 198 15  fremovexattr 199 16
    utimes 235 -  inotify_add_watch 254 27  openat 257 56  mkdirat 258 34  mknodat 259 33  fchownat 260 54
    futimesat 261 -  newfstatat 262 79  unlinkat 263 35  renameat 264 38  linkat 265 37  symlinkat 266 36
    readlinkat 267 78  fchmodat 268 53  faccessat 269 48  utimensat 280 88  renameat2 316 276  execveat 322 281
    statx 332 291  io_uring_setup 425  openat2 437  faccessat2 439  landlock_create_ruleset 444  landlock_add_rule 445
    landlock_restrict_self 446  fchmodat2 452  setxattrat 463  getxattrat 464  listxattrat 465  removexattrat 466
    file_setattr 469
"""


def _numbers() -> dict[str, int]:
    rows = [row.split() for line in _NUMBERS.splitlines() for row in line.strip().split("  ") if row]
    chosen = {name: (both * 2)[ARCHITECTURE.column] for name, *both in rows} if ARCHITECTURE else {}
    return {name: int(number) for name, number in chosen.items() if number != "-"}


NUMBERS = _numbers()

_PR_SET_PDEATHSIG, _PR_CAPBSET_DROP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 24, 36, 38

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: Any) -> int:
    """A function of the C library, with its failure as an OSError."""
    result: int = getattr(_libc, function)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def system_call(name: str, *arguments: Any) -> int:
    if name not in NUMBERS:
        raise Unavailable(f"vgpu does not know the system calls of {platform.machine()}")
    return call("syscall", NUMBERS[name], *arguments)


def die_with_parent() -> None:
    call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    """Descendants whose parents end become this process's children, so that it can find them."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def forbid_new_privileges() -> None:
    """Landlock and seccomp require it of a process that is not privileged."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def drop_capability(number: int) -> None:
    """For the programs that this process starts, even as root."""
    call("prctl", _PR_CAPBSET_DROP, number, 0, 0, 0)


def is_inside(path: str, folder: str) -> bool:
    """True of the folder itself too. Both paths are absolute, with their links resolved."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
