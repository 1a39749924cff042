"""The runtime's streams and events, on torch's. A stream's handle is its number."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from vgpu._cuda import errors
from vgpu._cuda.extensions.runtime.addresses import write
from vgpu._cuda.graphs import capture

_DEFAULTS = (0, 1, 2)  # also cudaStreamLegacy and cudaStreamPerThread
_NON_BLOCKING, _NOT_TIMED = 1, 2

_blocking: set[int] = set()  # unlike torch's streams, these wait for the default stream, which waits for them
_events: dict[int, Any] = {}  # by handle


def of(handle: int) -> Any:
    """It must be of the current card, whose index a stream's number holds: see new_stream in the bridge."""
    if handle in _DEFAULTS:
        return torch.cuda.default_stream()
    if handle >> 8 & 15 != torch.cuda.current_device():
        raise errors.cuda_error(errors.INVALID_HANDLE, "The stream is of another card than the current one.")
    return torch.cuda.get_stream_from_external(handle)


@contextlib.contextmanager
def using(handle: int) -> Iterator[None]:
    """Makes it the current stream."""
    if handle == torch._C._cuda_getCurrentRawStream(torch.cuda.current_device()) and handle not in _blocking:
        yield
        return
    stream, default = of(handle), torch.cuda.default_stream()
    is_blocking = handle in _blocking and capture.current(stream=handle) is None
    if is_blocking:
        stream.wait_stream(default)
    with torch.cuda.stream(stream):
        yield
    if is_blocking:
        default.wait_stream(stream)


def _event(handle: int) -> Any:
    if handle not in _events:
        raise errors.cuda_error(errors.INVALID_HANDLE)
    return _events[handle]


def create_stream(result: int, flags: int, priority: int) -> None:
    handle = torch.cuda.Stream(priority=priority).cuda_stream
    if not flags & _NON_BLOCKING:
        _blocking.add(handle)
    write(result, ctypes.c_void_p, handle)


def destroy_stream(handle: int) -> None:
    _blocking.discard(handle)


def synchronize_stream(handle: int) -> None:
    of(handle).synchronize()


def stream_priority(result: int, handle: int) -> None:
    write(result, ctypes.c_int, of(handle).priority)


def is_capturing(result: int, handle: int) -> None:
    write(result, ctypes.c_int, capture.current(stream=of(handle).cuda_stream) is not None)


def create_event(result: int, flags: int) -> None:
    event = torch.cuda.Event(enable_timing=not flags & _NOT_TIMED)
    _events[id(event)] = event
    write(result, ctypes.c_void_p, id(event))


def destroy_event(handle: int) -> None:
    del _events[id(_event(handle))]


def record_event(handle: int, stream: int) -> None:
    with using(stream):
        _event(handle).record()


def wait_for_event(stream: int, handle: int) -> None:
    of(stream).wait_event(_event(handle))


def synchronize_event(handle: int) -> None:
    _event(handle).synchronize()


def elapsed_time(result: int, start: int, end: int) -> None:
    try:
        write(result, ctypes.c_float, _event(start).elapsed_time(_event(end)))
    except ValueError as error:  # one is not timed, or not recorded
        raise errors.cuda_error(errors.INVALID_HANDLE, str(error)) from None


CALLS = (
    *(create_stream, destroy_stream, synchronize_stream, stream_priority, is_capturing),
    *(create_event, destroy_event, record_event, wait_for_event, synchronize_event, elapsed_time),
)
