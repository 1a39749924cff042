"""The pool as Python programs see it."""

import os
from pathlib import Path
from typing import Any, NoReturn

from vram._base import _host
from vram._base._sizes import parse_size
from vram._handles import Block, PoolHandle
from vram._storage import TensorStorage

_PUBLIC_STATS = (
    "size",
    "ram",
    "allocated",
    "peak_allocated",
    "blocks",
    "reserved",
    "peak_reserved",
    "resident",
    "peak_resident",
    "spilled",
    "bytes_read",
    "bytes_written",
    "hits",
    "misses",
)


class VirtualVRAM:
    """A device's memory: `size` bytes, of which at most `ram` stay in host memory and the rest go to disk.

    Sizes are bytes, or text such as "4GiB", "4 GB", "512m" or "1.5G". `ram` defaults to half of what is
    available, container limits included, and `spill_dir` to a temporary folder on a real disk.
    """

    def __init__(
        self,
        size: int | str = "16GiB",
        *,
        ram: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._size = parse_size(size, "size")
        spare = _host.default_ram()
        self._ram = spare if ram is None else parse_size(ram, "ram")
        self._spill_dir = _host.spill_folder(spill_dir)
        self._handle = PoolHandle(self._size, self._ram, spare, os.fsencode(self._spill_dir))
        self._storage = TensorStorage(self._handle)
        self._whole_budget = self._ram, spare

    def _share_budget(self, processes: int) -> None:
        """Keep to one process's part of the budget that the pool was made with."""
        self._ram, spare = (max(nbytes // processes, 1) for nbytes in self._whole_budget)
        self._handle.set_budget(self._ram, spare)

    @property
    def size(self) -> int:
        """The capacity in bytes."""
        return self._size

    @property
    def ram(self) -> int:
        """The budget of host memory in bytes."""
        return self._ram

    @property
    def spill_dir(self) -> Path:
        """Where the nameless spill files are."""
        return self._spill_dir

    @property
    def storage(self) -> TensorStorage:
        """Numpy arrays kept in this pool by name."""
        return self._storage

    def allocate(self, nbytes: int | str) -> Block:
        """An uninitialised block. Raises `OutOfMemoryError` past the capacity."""
        return self._handle.allocate(parse_size(nbytes, "nbytes", smallest=0))

    def empty_cache(self) -> None:
        """Return the memory of freed blocks to the system."""
        self._handle.empty_cache()

    def stats(self) -> dict[str, Any]:
        """The pool's counters, taken at one instant."""
        stats = self._handle.stats()
        return {
            **{name: stats[name] for name in _PUBLIC_STATS},
            "hit_rate": stats["hits"] / (stats["hits"] + stats["misses"]) if stats["misses"] else 1.0,
            "disk_wait_seconds": stats["wait_nanoseconds"] / 1e9,
        }

    def reset_peak_stats(self) -> None:
        """Start each `peak_` counter again from its present value."""
        self._handle.reset_peaks()

    def __repr__(self) -> str:
        return f"VirtualVRAM({self._size}, ram={self._ram}, spill_dir={str(self._spill_dir)!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a VirtualVRAM cannot be pickled or copied: save the tensors in it instead")
