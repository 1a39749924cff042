"""The system calls that take a path, or that change a file through a read-only descriptor."""

import enum
from typing import NamedTuple

AT_SYMLINK_NOFOLLOW, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x400, 0x1000


class Use(enum.Enum):
    READ = enum.auto()
    EXECUTE = enum.auto()
    OPEN = enum.auto()  # its flags tell the rest
    CREATE = enum.auto()
    REMOVE = enum.auto()  # also either name of a rename
    CHANGE = enum.auto()  # the file's length, mode, owner, times or attributes
    LINK = enum.auto()  # the file that gets another name


class Operand(NamedTuple):
    """The numbers are positions among the call's arguments."""

    use: Use
    path: int | None  # None if the call takes only a descriptor
    descriptor: int | None = None  # what a relative path starts from, if not the current folder
    follows: bool = True  # a link at the end of the path, unless the flags say otherwise
    flags: int | None = None


def _each(names: str, *operands: Operand) -> dict[str, tuple[Operand, ...]]:
    return dict.fromkeys(names.split(), operands)


WITH_FILES = {
    **_each("stat access statfs chdir getxattr listxattr", Operand(Use.READ, 0)),
    **_each("lstat readlink lgetxattr llistxattr", Operand(Use.READ, 0, follows=False)),
    **_each("inotify_add_watch", Operand(Use.READ, 1)),
    **_each("faccessat", Operand(Use.READ, 1, 0)),
    **_each("readlinkat", Operand(Use.READ, 1, 0, follows=False)),
    **_each("newfstatat faccessat2", Operand(Use.READ, 1, 0, flags=3)),
    **_each("statx", Operand(Use.READ, 1, 0, flags=2)),
    **_each("execve", Operand(Use.EXECUTE, 0)),
    **_each("execveat", Operand(Use.EXECUTE, 1, 0, flags=4)),
    **_each("creat", Operand(Use.OPEN, 0)),
    **_each("open", Operand(Use.OPEN, 0, flags=1)),
    **_each("openat", Operand(Use.OPEN, 1, 0, flags=2)),
    **_each("mkdir mknod", Operand(Use.CREATE, 0, follows=False)),
    **_each("mkdirat mknodat", Operand(Use.CREATE, 1, 0, follows=False)),
    **_each("symlink", Operand(Use.CREATE, 1, follows=False)),
    **_each("symlinkat", Operand(Use.CREATE, 2, 1, follows=False)),
    **_each("link", Operand(Use.LINK, 0, follows=False), Operand(Use.CREATE, 1, follows=False)),
    **_each("linkat", Operand(Use.LINK, 1, 0, follows=False, flags=4), Operand(Use.CREATE, 3, 2, follows=False)),
    **_each("unlink rmdir", Operand(Use.REMOVE, 0, follows=False)),
    **_each("unlinkat", Operand(Use.REMOVE, 1, 0, follows=False)),
    **_each("rename", Operand(Use.REMOVE, 0, follows=False), Operand(Use.REMOVE, 1, follows=False)),
    **_each("renameat renameat2", Operand(Use.REMOVE, 1, 0, follows=False), Operand(Use.REMOVE, 3, 2, follows=False)),
    **_each("truncate chmod chown utime utimes setxattr removexattr", Operand(Use.CHANGE, 0)),
    **_each("lchown lsetxattr lremovexattr", Operand(Use.CHANGE, 0, follows=False)),
    **_each("fchmodat futimesat", Operand(Use.CHANGE, 1, 0)),
    **_each("fchmodat2 utimensat", Operand(Use.CHANGE, 1, 0, flags=3)),
    **_each("fchownat", Operand(Use.CHANGE, 1, 0, flags=4)),
    **_each("fchmod fchown fsetxattr fremovexattr", Operand(Use.CHANGE, None, 0)),
}
WITH_SOCKETS = {"bind": Use.CREATE, "connect": Use.READ}  # the address of a Unix socket is a path

# The script is told that the kernel lacks these, and libraries then use the older calls above.
HIDDEN = "openat2 io_uring_setup setxattrat getxattrat listxattrat removexattrat file_setattr".split()
