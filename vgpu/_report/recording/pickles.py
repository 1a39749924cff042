"""Opens a snapshot file as plain data. Nothing in it is imported or called."""

import contextlib
import os
import pickle
import re
import resource
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NoReturn

LARGEST_FILE = 1 << 30
MOST_RECORDS = 5_000_000
HOW_TO_RECORD = "Write one with torch.cuda.memory._record_memory_history() and then _dump_snapshot(FILE)."

# A dict, perhaps memoized, then three strings that came earlier ("action", its value and "addr") and a long integer.
_EVENT_START = re.compile(rb"\}(?:\x94|q.|r....)?\((?:h.|j....){3}\x8a", re.DOTALL)

_OTHER_FORMATS = {
    b"PK": "a zip archive, such as a torch.save checkpoint",
    b"\x1f\x8b": "compressed with gzip, so unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, so run `git lfs pull` first",
}


class SnapshotError(ValueError):
    """The input cannot be replayed. The text says why."""


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise SnapshotError(
            f"it is not a memory snapshot: it refers to {f'{module}.{name}'!r:.80}, which was not loaded, and a "
            f"snapshot holds only plain data. {HOW_TO_RECORD}"
        )


@contextlib.contextmanager
def _memory_limit(nbytes: int) -> Iterator[None]:
    """One damaged length or memo index makes pickle fill gigabytes. Under this limit it raises MemoryError."""
    earlier, statm = resource.getrlimit(resource.RLIMIT_AS), Path("/proc/self/statm")
    if statm.exists():
        limit = int(statm.read_text().split()[0]) * resource.getpagesize() + nbytes
        if earlier[0] == resource.RLIM_INFINITY or limit < earlier[0]:
            resource.setrlimit(resource.RLIMIT_AS, (limit, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, earlier)


def _check_ends(file: BinaryIO) -> None:
    head = file.read(32)
    if not head.startswith(pickle.PROTO):
        what = next((what for magic, what in _OTHER_FORMATS.items() if head.startswith(magic)), "not a binary pickle")
        raise SnapshotError(f"it is not a memory snapshot: it is {what if head else 'empty'}. {HOW_TO_RECORD}")
    file.seek(-1, os.SEEK_END)
    if file.read(1) != pickle.STOP:
        raise SnapshotError("it is truncated. Copy it again, or let _dump_snapshot finish before the process ends.")
    file.seek(0)


def check_count(count: int) -> None:
    if count > MOST_RECORDS:
        raise SnapshotError(
            f"it has too many events or blocks: the limit is {MOST_RECORDS:,}. Record less, with "
            "_record_memory_history(max_entries=...)."
        )


def _check_events(file: BinaryIO) -> None:
    """Unpickling takes 500 bytes for each event, so they are counted first, by how their pickles begin."""
    count = 0
    while piece := file.read(1 << 20):
        check_count(count := count + len(_EVENT_START.findall(piece)))
    file.seek(0)


def _unpickle(file: BinaryIO, size: int) -> object:
    try:
        with _memory_limit((256 << 20) + 24 * size):
            return _PlainUnpickler(file).load()
    except SnapshotError:
        raise
    except MemoryError:
        raise SnapshotError(
            f"it is damaged, or too large for this machine's memory. Up to {MOST_RECORDS:,} events are read, and a "
            "million take 0.8 GiB."
        ) from None
    except Exception as error:  # pickle documents no complete list
        raise SnapshotError(f"it is truncated or damaged ({error!r:.100}). Copy or record it again.") from None


def load(path: Path) -> object:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise SnapshotError("it is not a regular file. Name the file that _dump_snapshot wrote.")
        if status.st_size > LARGEST_FILE:
            raise SnapshotError(
                f"it has {status.st_size:,} bytes, and the limit is {LARGEST_FILE >> 30} GiB. Record less, with "
                "_record_memory_history(max_entries=..., stacks='python')."
            )
        with path.open("rb") as file:
            _check_ends(file)
            _check_events(file)
            return _unpickle(file, status.st_size)
    except OSError as error:
        raise SnapshotError(f"{error.strerror}.") from None
