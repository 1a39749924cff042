"""Shows Python each launch on a card. The bridge's core/observer.h says what a launch is."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

from vgpu.bridge._library import library


class Launch(NamedTuple):
    name: str
    device: int
    stream: int
    reads: list[range]  # of device addresses
    writes: list[range]


_RANGES = (ctypes.POINTER(ctypes.c_size_t * 2), ctypes.c_size_t)
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_int64, *_RANGES, *_RANGES)

_records: list[list[Launch]] = []


def _ranges(pairs: Any, count: int) -> list[range]:
    return [range(address, address + nbytes) for address, nbytes in pairs[:count]] if count else []


@_Callback  # type: ignore[untyped-decorator,misc]
def _note(name: bytes, device: int, stream: int, *ranges: Any) -> None:
    for record in _records:
        record.append(Launch(name.decode(), device, stream, _ranges(*ranges[:2]), _ranges(*ranges[2:])))


@contextlib.contextmanager
def recorded() -> Iterator[list[Launch]]:
    """The launches of all threads, in the order in which they end."""
    _records.append(record := list[Launch]())
    library().vgpu_set_launch_callback(_note)
    try:
        yield record
    finally:
        _records[:] = [other for other in _records if other is not record]
        library().vgpu_set_launch_callback(_note if _records else None)
