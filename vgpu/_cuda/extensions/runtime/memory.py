"""The runtime's allocations and copies. They are torch's own, and so are booked, captured and checked for races."""

import ctypes

import torch

from vgpu._cuda import errors
from vgpu._cuda.device_code import launch
from vgpu._cuda.extensions.runtime import addresses, native, streams
from vgpu._cuda.extensions.runtime.addresses import write
from vgpu._cuda.graphs import capture
from vgpu._cuda.runtime import host_allocator
from vgpu.bridge._library import library

_TO_DEVICE, _TO_HOST, _ON_DEVICE = 1, 2, 3  # of cudaMemcpyKind
_UNREGISTERED, _PINNED, _DEVICE = range(3)  # of cudaMemoryType

_owned: dict[int, torch.Tensor] = {}  # by address


def _give(result: int, block: torch.Tensor) -> None:
    _owned[block.data_ptr()] = block
    write(result, ctypes.c_void_p, block.data_ptr())


def malloc(result: int, nbytes: int, stream: int | None = None) -> None:
    if stream is None:
        capture.refuse_waiting(torch.cuda.current_device())
        # A card's would be fresh, and so race with no earlier use of a cached block.
        library().vgpu_synchronize_stream(torch.cuda.current_device(), 0)
    with streams.using(stream or 0):
        _give(result, torch.empty(nbytes, dtype=torch.uint8, device="cuda"))


def malloc_pinned(result: int, nbytes: int) -> None:
    _give(result, torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True))


def free(address: int, stream: int | None = None) -> None:
    """With no stream, it first waits for the card."""
    if address and address not in _owned:
        raise errors.cuda_error(errors.INVALID_VALUE, f"{address:#x} is not a live result of cudaMalloc.")
    if address and stream is None:
        torch.cuda.synchronize()
    elif address:
        _owned[address].record_stream(streams.of(stream or 0))
    _owned.pop(address, None)


def _is_variable(address: int) -> bool:
    """Whether it is in a library, as a __device__ variable is. So is a static one of the host's."""
    return bool(native.runtime().vgpu_find_library(address, ctypes.byref(ctypes.c_size_t())))


def _rows(address: int, pitch: int, width: int, height: int, must_be_device: bool) -> torch.Tensor:
    nbytes = pitch * (height - 1) + width
    if whole := addresses.allocation(address):
        device = torch.device("cuda", addresses.card_holding(address))
    elif not address or (must_be_device and not addresses.pinned(address) and not _is_variable(address)):
        raise errors.cuda_error(errors.INVALID_VALUE, f"{address:#x} is not on a card.")
    else:
        whole, device = range(address, address + nbytes), torch.device("cpu")
    if address + nbytes > whole.stop:
        raise errors.cuda_error(
            errors.INVALID_VALUE,
            f"{nbytes} bytes at byte {address - whole.start} are out of bounds of an allocation that has {len(whole)}.",
        )
    return addresses.tensor_on(whole, device).as_strided((height, width), (pitch, 1), address - whole.start)


def copy(
    target: int, target_pitch: int, source: int, source_pitch: int, width: int, height: int, kind: int, *stream: int
) -> None:
    if not width or not height:
        return
    to = _rows(target, target_pitch, width, height, kind in (_TO_DEVICE, _ON_DEVICE))
    data = _rows(source, source_pitch, width, height, kind in (_TO_HOST, _ON_DEVICE))
    if data.is_cuda and to.is_cpu and kind != _ON_DEVICE and launch.is_dry_run():
        launch.note_read_by_host(data)
    # A copy from or to memory that is not pinned is over when it returns, even if it is asynchronous.
    may_overlap = all(each.is_cuda or addresses.pinned(each.data_ptr()) for each in (to, data))
    with streams.using(stream[0] if stream else 0):
        if to.is_cpu and data.is_cpu and (graph := capture.current()) is not None:
            return graph.defer(
                torch.Tensor.copy_, (to, data if _is_variable(source) or may_overlap else data.clone()), [to]
            )
        to.copy_(data, non_blocking=bool(stream) and may_overlap)


def fill(target: int, byte: int, nbytes: int, stream: int) -> None:
    if nbytes:
        with streams.using(stream):
            _rows(target, nbytes, nbytes, 1, True).fill_(byte & 255)


def locate(kind: int, device: int, address: int) -> None:
    is_on_card = bool(addresses.allocation(address))
    write(kind, ctypes.c_int, _DEVICE if is_on_card else _PINNED if addresses.pinned(address) else _UNREGISTERED)
    write(device, ctypes.c_int, addresses.card_holding(address))


def memory_info(free: int, total: int) -> None:
    for result, nbytes in zip((free, total), torch.cuda.mem_get_info(), strict=True):
        write(result, ctypes.c_size_t, nbytes)


def register_host(address: int, nbytes: int, flags: int) -> int:
    return host_allocator.register(address, nbytes, flags)


def unregister_host(address: int) -> int:
    return host_allocator.unregister(address)


def empty_cache() -> None:
    torch.cuda.empty_cache()


CALLS = (malloc, malloc_pinned, free, copy, fill, locate, memory_info, register_host, unregister_host, empty_cache)
