"""What any kernel that reaches memory by address needs: its bytes in RAM, a report to the observers, and `fit`."""

import ctypes
import enum
import time
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any

import torch

from vgpu._cuda.graphs import capture
from vgpu.bridge._library import library

_Range = ctypes.c_size_t * 2  # an address and a length, as in the bridge's core/region.h
_Touched = ctypes.c_size_t * 3  # those, and a Coverage
_NO_LIMIT = 2**64 - 1

_host_read_placeholders = False


class UnmaterializedError(Exception):
    """Under `fit`, a kernel has reached for a tensor that is too large to have bytes."""


class Coverage(enum.IntEnum):
    """How many of a range's bytes a kernel is known to touch, as in the bridge's core/region.h."""

    ALL = 0
    ENDS = 1
    SOME = 2


class Buffer:
    """A whole storage. A pointer that comes from one of its tensors may reach any of its bytes, and no others."""

    def __init__(self, name: str, start: int, nbytes: int, storage: torch.UntypedStorage | None = None) -> None:
        self.name, self.start, self.end, self.storage = name, start, start + nbytes, storage
        self.is_in_pool = nbytes > 0 and (storage is None or storage.is_cuda)
        self.read = self.written = range(0)  # the addresses from the first to the last that the kernel has touched
        self.bytes_read = self.bytes_written = 0  # with repeats
        self.coverage = Coverage.ALL  # the most that may be claimed for those

    def touched(self, *, writes: bool) -> tuple[range, Coverage]:
        addresses, nbytes = (self.written, self.bytes_written) if writes else (self.read, self.bytes_read)
        return addresses, max(self.coverage, Coverage.ENDS if nbytes < len(addresses) else Coverage.ALL)


def is_dry_run() -> bool:
    return bool(library().vgpu_largest_computed() != _NO_LIMIT)


def is_unmaterialized(buffer: Buffer) -> bool:
    return buffer.is_in_pool and buffer.end - buffer.start > library().vgpu_largest_computed()


def has_placeholders(tensor: torch.Tensor) -> bool:
    return bool(library().vgpu_has_placeholders(tensor._cdata))


def note_read_by_host(tensor: torch.Tensor) -> None:
    """Under `fit`, native code is about to read a tensor."""
    global _host_read_placeholders
    is_skipped = tensor.untyped_storage().nbytes() > library().vgpu_largest_computed()
    _host_read_placeholders |= is_skipped or has_placeholders(tensor)


def doubt() -> str | None:
    """Why `fit` can give no verdict, as a clause."""
    clause = "a CUDA extension read the result of skipped work, and may size its tensors by it (--compute tells)"
    return clause if _host_read_placeholders else None


def _report(name: str, device: int, stream: int, began: int, *reads_and_writes: Iterable[tuple[range, int]]) -> None:
    arguments: list[Any] = []
    for ranges in reads_and_writes:
        entries = [_Touched(each.start, len(each), coverage) for each, coverage in ranges if each]
        arguments += [(_Touched * len(entries))(*entries), len(entries)]
    library().vgpu_report_launch(name.encode(), device, stream, *arguments, began)


def _addresses(tensor: torch.Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def mark_skipped(tensors: Iterable[torch.Tensor], *, fill: bool) -> None:
    """Notes that their values came from skipped work. With `fill`, the small ones are given placeholders."""
    for tensor in tensors:
        library().vgpu_mark_skipped(tensor._cdata, fill)


def skip(
    name: str, reads: Sequence[torch.Tensor], writes: Sequence[torch.Tensor], coverage: Coverage = Coverage.ALL
) -> None:
    """In place of a launch on the current stream, under `fit`. A tensor that is in both lists keeps its values."""
    if (graph := capture.current()) is not None:
        mark_skipped(writes, fill=False)
        return graph.defer(skip, (name, list(reads), list(writes)), writes)
    for tensor in writes:
        mark_skipped([tensor], fill=not any(tensor is read for read in reads))
    device = torch.cuda.current_device()
    stream = torch._C._cuda_getCurrentRawStream(device)
    ranges = ([(_addresses(each), coverage) for each in tensors] for tensors in (reads, writes))
    _report(name, device, stream, 0, *ranges)


class Launch:
    """One run of a kernel. Inside `with`, a buffer is in RAM from when it is first touched."""

    def __init__(self, name: str, device: int, stream: int) -> None:
        self.name, self.device, self.stream = name, device, stream
        self.buffers: list[Buffer] = []
        self._pins: list[ctypes.c_void_p] = []

    def add(self, name: str, tensor: torch.Tensor) -> Buffer:
        addresses = _addresses(tensor)
        self.buffers.append(Buffer(name, addresses.start, len(addresses), tensor.untyped_storage()))
        self.buffers[-1].coverage = Coverage.ALL if tensor.is_contiguous() else Coverage.ENDS
        return self.buffers[-1]

    def find(self, address: int) -> Buffer | None:
        """For a pointer that came from no argument, such as one that was held in a tensor."""
        for buffer in self.buffers:
            if buffer.start <= address < buffer.end:
                return buffer
        found = _Range()
        library().vgpu_find_allocation(address % 2**64, found)
        if not found[1]:
            return None
        self.buffers.append(Buffer(f"the tensor at {found[0]:#x}", *found))
        return self.buffers[-1]

    def touch(self, buffer: Buffer, start: int, end: int, nbytes: int, *, writes: bool) -> None:
        """Call it before using `nbytes` of those addresses."""
        known = buffer.written if writes else buffer.read
        if known:
            start, end = min(start, known.start), max(end, known.stop)
        elif buffer.is_in_pool and not buffer.written:
            self.pin(buffer, writes)
        if writes:
            buffer.written, buffer.bytes_written = range(start, end), buffer.bytes_written + nbytes
        else:
            buffer.read, buffer.bytes_read = range(start, end), buffer.bytes_read + nbytes

    def pin(self, buffer: Buffer, is_writable: bool) -> None:
        if is_unmaterialized(buffer):
            raise UnmaterializedError(buffer.name)
        storage, pin = None if buffer.storage is None else buffer.storage._cdata, ctypes.c_void_p()
        library().vgpu_pin(storage, _Range(buffer.start, buffer.end - buffer.start), is_writable, ctypes.byref(pin))
        self._pins.append(pin)

    def __enter__(self) -> "Launch":
        self._began = time.time_ns()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        pins, self._pins = self._pins, []
        buffers, self.buffers = [buffer for buffer in self.buffers if buffer.is_in_pool], []
        library().vgpu_unpin((ctypes.c_void_p * len(pins))(*pins), len(pins))
        if error is None:
            reads, writes = ([buffer.touched(writes=writes) for buffer in buffers] for writes in (False, True))
            _report(self.name, self.device, self.stream, self._began, reads, writes)
