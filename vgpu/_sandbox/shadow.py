"""A copy-on-write view of the file system, kept in a folder by one process. It stands in for overlayfs.

The shadow tree has the same paths as the real one. A folder is *mirrored* there when something in it first changes: it
gets a *stub* for each of its entries, which is an empty file or folder that stands for the real one. From then on the
kernel lists, renames and removes its entries as they are. A stub gives way to a copy when the file is written.
"""

import errno
import os
import re
import shutil
import stat
from typing import NamedTuple

from vgpu._sandbox.layers import STUB_MODE
from vgpu._sandbox.linux import is_inside

_MOST_LINKS = 40
_PROCESS_LINK = re.compile(r"/proc/\d+/(task/\d+/)?(cwd|root|exe|fd/\d+)")


class Place(NamedTuple):
    path: str  # in the view, with its links resolved. The root is "".
    actual: str  # where the kernel finds it: in the shadow tree, or in the real one
    kind: int | None  # stat.S_IFREG and so on, or None if there is nothing
    parent: "Place | None"
    is_passed: bool = False  # it is one of the paths whose changes are real, or inside one


class Shadow:
    def __init__(self, root: str, passed: list[str]) -> None:
        self.root, self._passed = root, {"/proc", "/sys", *passed}
        self._origins: dict[int, str] = {}  # the real path that each stub stands for, by the stub's inode
        self._unlisted: dict[int, tuple[str, set[str]]] = {}  # for a folder that can't be read: the names tried so far
        self._folders: dict[str, Place] = {}  # recent answers of `find`
        self._top = Place("", root, stat.S_IFDIR, None)
        os.mkdir(root)
        self._fill(root, "/")

    def holds(self, actual: str) -> bool:
        return is_inside(actual, self.root)

    def in_view(self, actual: str) -> str:
        """A program may learn a path in the shadow tree, from /proc, and use it."""
        return actual.removeprefix(self.root) or "/" if self.holds(actual) else actual

    def forget(self) -> None:
        """Call it when an entry is renamed or removed."""
        self._folders.clear()

    def find(self, path: str, follow: bool, thread: int) -> Place:
        """Resolves an absolute path as the kernel would for that thread. `follow` is for a link at its end."""
        folder, _, name = path.rpartition("/")
        if (start := self._folders.get(folder)) is None:
            start, is_lasting = self._walk(self._top, self.in_view(folder + "/"), True, thread)
            if is_lasting and start.kind == stat.S_IFDIR:
                self._folders[folder] = start
        return self._walk(start, name, follow, thread)[0]

    def _walk(self, place: Place, path: str, follow: bool, thread: int) -> tuple[Place, bool]:
        """Also says whether every process would get this answer, until `forget`."""
        names, links, is_lasting = path.split("/")[::-1], 0, True
        while names:
            if place.kind != stat.S_IFDIR:
                raise _error(errno.ENOENT if place.kind is None else errno.ENOTDIR)
            name = names.pop()
            if name in ("", ".", ".."):
                place = place.parent or place if name == ".." else place
                continue
            if place.path == "/proc" and name in ("self", "thread-self"):
                name = str(thread)
            parent, place = place, self._entry(place, name)
            is_lasting &= not place.is_passed
            if place.kind == stat.S_IFLNK and (names or follow):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP)
                target = os.readlink(place.actual)
                if _PROCESS_LINK.fullmatch(place.path) and (target[0] != "/" or target.endswith(" (deleted)")):
                    break  # a pipe or a file with no name, which only the kernel can follow
                names += self.in_view(target).split("/")[::-1]
                place = self._top if target[0] == "/" else parent
        return place, is_lasting

    def _entry(self, parent: Place, name: str) -> Place:
        path = f"{parent.path}/{name}"
        is_passed = parent.is_passed or path in self._passed
        actual = path if is_passed else f"{parent.actual}/{name}"
        try:
            status = os.lstat(actual)
        except FileNotFoundError:
            if not is_passed and self._unlisted and self._adds_unlisted(parent.actual, name):
                return self._entry(parent, name)
            return Place(path, actual, None, parent, is_passed)
        if stat.S_IMODE(status.st_mode) != STUB_MODE or status.st_ino not in self._origins or not self.holds(actual):
            place = Place(path, actual, stat.S_IFMT(status.st_mode), parent, is_passed)
        else:
            origin = self._origins[status.st_ino]
            place = Place(path, origin, stat.S_IFMT(os.lstat(origin).st_mode), parent)
        # An open folder is known by its actual path, which must therefore tell its path in the view.
        if place.kind == stat.S_IFDIR and place.actual != path and not self.holds(place.actual):
            return place._replace(actual=self.copy_up(place))
        return place

    def entry_to_change(self, place: Place) -> str:
        """Where to create, rename or remove this entry."""
        if place.is_passed or place.parent is None:
            return place.actual
        self.copy_up(place.parent)
        return self.root + place.path

    def copy_up(self, place: Place, *, keep_contents: bool = True) -> str:
        """Where to change this file or folder itself."""
        if place.is_passed or self.holds(place.actual):
            return place.actual
        copy = self.entry_to_change(place)
        status = os.lstat(copy)
        if stat.S_IMODE(status.st_mode) != STUB_MODE or status.st_ino not in self._origins:
            return copy  # a link, or something that was copied since `place` was found
        if place.kind == stat.S_IFDIR:
            self._fill(copy, place.actual)
        elif place.kind == stat.S_IFREG:
            self._copy(place.actual, copy, keep_contents)
        else:
            raise _error(errno.EPERM)  # a device, a pipe or a socket cannot be copied
        return copy

    def _copy(self, origin: str, stub: str, keep_contents: bool) -> None:
        """Until its mode changes it is still a stub, so a copy that fails half way is never seen."""
        status = os.stat(origin)
        if keep_contents:
            shutil.copyfile(origin, stub)
        os.utime(stub, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.chmod(stub, status.st_mode & 0o777)

    def _fill(self, folder: str, origin: str) -> None:
        status = os.stat(origin)
        try:
            entries = list(os.scandir(origin))
        except PermissionError:
            entries, self._unlisted[os.stat(folder).st_ino] = [], (origin, set())
        for entry in entries:
            self._add_stub(
                f"{folder}/{entry.name}", entry.path, entry.is_symlink(), entry.is_dir(follow_symlinks=False)
            )
        os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.chmod(folder, status.st_mode & 0o777 | 0o700)
        self.forget()

    def _add_stub(self, stub: str, origin: str, is_link: bool, is_folder: bool) -> None:
        if is_link:
            return os.symlink(os.readlink(origin), stub)
        os.mkdir(stub, STUB_MODE) if is_folder else os.mknod(stub, STUB_MODE)
        status = os.lstat(stub)
        if stat.S_IMODE(status.st_mode) != STUB_MODE:  # a folder inherits the set-group-ID bit
            os.chmod(stub, STUB_MODE)
        self._origins[status.st_ino] = origin

    def _adds_unlisted(self, folder: str, name: str) -> bool:
        """A folder such as /home may let a user pass without listing it. It gets each stub when that is asked for."""
        origin, tried = self._unlisted.get(os.stat(folder).st_ino, ("", {name}))
        if name in tried or not self.holds(folder):
            return False
        tried.add(name)
        if is_there := os.path.lexists(path := os.path.join(origin, name)):
            self._add_stub(f"{folder}/{name}", path, os.path.islink(path), os.path.isdir(path))
        return is_there


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
