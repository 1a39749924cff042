"""Pinned host memory: its statistics, and pinning memory that exists already."""

import ctypes
from typing import Any

from vgpu._cuda import errors
from vgpu.bridge._library import library

_COUNTS = ("allocations", "allocated_bytes", "active_requests", "active_bytes")
_TIMES = ("host_alloc_time", "host_free_time")

_registered: dict[int, int] = {}  # sizes, by address


def register(address: int, nbytes: int, flags: int) -> int:
    """Returns CUDA's error code."""
    if not address or not nbytes:
        return errors.INVALID_VALUE
    if any(start < address + nbytes and address < start + size for start, size in _registered.items()):
        return errors.ALREADY_REGISTERED
    if library().vgpu_is_pinned(address):  # by torch's allocator
        return errors.INVALID_VALUE
    _registered[address] = nbytes
    library().vgpu_set_pinned(address, nbytes)
    return 0


def unregister(address: int) -> int:
    if _registered.pop(address, None) is None:
        return errors.NOT_REGISTERED
    library().vgpu_set_pinned(address, 0)
    return 0


def _stats() -> dict[str, Any]:
    rows = (ctypes.c_int64 * 4 * len(_COUNTS + _TIMES))()
    library().vgpu_pinned_stats(rows)
    stats: dict[str, Any] = {}
    for name, row in zip(_COUNTS, rows, strict=False):
        stats[name] = dict(zip(("current", "peak", "allocated", "freed"), row, strict=True))
    for name, (total, most, least, count) in zip(_TIMES, rows[len(_COUNTS) :], strict=True):
        stats[name] = {"total": total, "max": most, "min": least, "count": count, "avg": total // max(count, 1)}
    return {"num_host_alloc": stats["allocations"]["allocated"], "num_host_free": stats["allocations"]["freed"]} | stats


NAMES: dict[str, Any] = {
    "_cuda_cudaHostAllocator": lambda: library().vgpu_allocator(True),
    "_cuda_hostMemoryStats": _stats,
    "_cuda_resetPeakHostMemoryStats": lambda: library().vgpu_reset_pinned_stats(True),
    "_cuda_resetAccumulatedHostMemoryStats": lambda: library().vgpu_reset_pinned_stats(False),
    "_host_emptyCache": lambda: library().vgpu_empty_pinned_cache(),
}
