"""The folders that hold what a script wrote in its view, and how some of that is made real when it has ended."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

STUB_MODE = stat.S_ISVTX | 0o700  # marks an entry of the shadow tree that only stands for a real one


class Layer(NamedTuple):
    real: str  # the folder whose changes it holds
    folder: str


class Change(NamedTuple):
    """A file or link that was written in the view, or a folder that was made there."""

    path: str
    source: str  # in the layer
    is_folder: bool


def unlock(folder: str | os.PathLike[str]) -> None:
    """The script may have made folders that even their owner cannot list or empty."""
    for top, names, _ in os.walk(folder):
        for inner in (os.path.join(top, name) for name in names):
            if not os.path.islink(inner) and not os.access(inner, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(inner, 0o700)


def changes(layer: Layer) -> Iterator[Change]:
    """Each folder comes before what it holds."""
    for entry in sorted(os.scandir(layer.folder), key=lambda entry: entry.name):
        path, mode = os.path.join(layer.real, entry.name), entry.stat(follow_symlinks=False).st_mode
        if stat.S_IMODE(mode) == STUB_MODE:
            continue
        if stat.S_ISDIR(mode):
            if not os.path.isdir(path):
                yield Change(path, entry.path, True)
            yield from changes(Layer(path, entry.path))
        elif stat.S_ISLNK(mode):
            if not os.path.islink(path) or os.readlink(path) != os.readlink(entry.path):
                yield Change(path, entry.path, False)
        elif stat.S_ISREG(mode) and _has_contents(entry.path):
            yield Change(path, entry.path, False)


def _has_contents(file: str) -> bool:
    """When only a file's name or mode changes, overlayfs makes a marked one that has nothing but holes."""
    with contextlib.suppress(OSError):
        return "trusted.overlay.metacopy" not in os.listxattr(file)
    return True


def make_real(change: Change) -> None:
    """A file appears whole or not at all."""
    folder = change.path if change.is_folder else os.path.dirname(change.path)
    os.makedirs(folder, exist_ok=True)
    if not change.is_folder:
        with tempfile.TemporaryDirectory(prefix=".vgpu-", dir=folder) as beside:  # the layer may be on another disk
            os.replace(shutil.move(change.source, os.path.join(beside, "file")), change.path)
