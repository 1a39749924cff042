"""Streams and events. Every op is done when it returns, so a stream is only a name and an event is only a time."""

import time
from typing import Any

import torch

from vgpu._cuda import errors, unsupported
from vgpu._cuda.runtime import devices

_C: Any = torch._C
_CUDA = 1  # c10::DeviceType


class _CudaStreamBase(_C.Stream):  # type: ignore[misc]
    def __new__(
        cls, priority: int = 0, stream_id: int = 0, device_index: int = 0, device_type: int = 0, stream_ptr: int = 0
    ) -> Any:
        torch.cuda._lazy_init()
        if stream_ptr:
            stream_id, device_index, device_type = _external(stream_ptr, torch.cuda.current_device())
        if stream_id or device_index or device_type:
            return super().__new__(cls, stream_id=stream_id, device_index=device_index, device_type=device_type)
        return super().__new__(cls, torch.device("cuda", torch.cuda.current_device()), priority=priority)

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)

    @property
    def priority(self) -> int:
        return -(int(self.stream_id) >> 4 & 3)  # see getNewStream in the bridge

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def synchronize(self) -> None:
        devices.note_sync()


class _CudaEventBase(_C.Event):  # type: ignore[misc]
    def __new__(cls, enable_timing: bool, blocking: bool, interprocess: bool, external: bool) -> Any:
        event = super().__new__(cls, "cuda", enable_timing=bool(enable_timing), blocking=bool(blocking))
        event._is_timed = bool(enable_timing)
        return event

    @property
    def cuda_event(self) -> int:
        return int(self.event_id)

    @property
    def device(self) -> torch.device | None:
        return super().device if self.event_id else None

    def record(self, stream: Any) -> None:
        if (own := self.device) is not None and own != stream.device:
            raise RuntimeError(
                f"Event device {own.index} does not match recording stream's device {stream.device.index}."
            )
        super().record(stream)
        self._time = time.perf_counter()  # torch.Event compares only objects of exactly its own type

    def elapsed_time(self, end: "_CudaEventBase") -> float:
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.event_id and end.event_id):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if self.device != end.device:
            raise errors.cuda_error(errors.INVALID_HANDLE)
        return (end._time - self._time) * 1000

    ipc_handle = from_ipc_handle = staticmethod(unsupported.refusal(unsupported.IPC))


def _external(pointer: int, index: int) -> tuple[int, int, int]:
    return pointer, index, _CUDA


def _current(index: int) -> tuple[int, int, int]:
    stream = _C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, _CUDA


def _set(stream_id: int, device_index: int, device_type: int) -> None:
    _C._accelerator_setStream(_C.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type))


NAMES: dict[str, Any] = {
    "_CudaStreamBase": _CudaStreamBase,
    "_CudaEventBase": _CudaEventBase,
    "_cuda_getCurrentStream": _current,
    "_cuda_getCurrentRawStream": lambda index: _current(index)[0],
    "_cuda_getDefaultStream": lambda index: (0, *_current(index)[1:]),
    "_cuda_getStreamFromExternal": _external,
    "_cuda_setStream": _set,
    "_cuda_isCurrentStreamCapturing": lambda: False,
}
