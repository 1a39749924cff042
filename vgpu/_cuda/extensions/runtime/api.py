"""Answers the calls of CUDA's runtime. runtime_calls.h names each function, and passes its arguments as integers."""

import atexit
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from vgpu._backend import tracing
from vgpu._cuda import cards, errors
from vgpu._cuda.extensions.runtime import launching, memory, native, properties, streams
from vgpu._cuda.extensions.runtime.addresses import write
from vgpu._cuda.races import raising
from vgpu.bridge._library import library

_PYTHON_KERNEL_KEY = "PrivateUse3"  # kPythonKernelKeys in the bridge


class _Failure(threading.local):
    """This thread's last one. Its text says more than the code that the extension gets."""

    code, text = 0, ""


class _Thrown(Exception):
    """Its cause goes through the extension as an exception, and not as an error code."""


_last = _Failure()


def _error(code: int) -> Exception:
    detail = _last.text.partition("\n")[2] if code == _last.code else ""
    return errors.cuda_error(code, detail)


@functools.cache
def _lasting_text(code: int) -> ctypes.c_char_p:
    return ctypes.c_char_p(errors.text_of(code).encode())


def error_text(result: int, code: int) -> None:
    write(result, ctypes.c_char_p, ctypes.cast(_lasting_text(code), ctypes.c_void_p).value)


def fail(code: int) -> int:
    return code


def raise_error(code: int) -> None:
    raise _Thrown from _error(code)


def raise_unless_seen(code: int) -> None:
    """On a card, torch's next launch would report the error that an extension has left behind."""
    error = _error(code)
    error.args = (f"{error}\nThe extension did not check for this error.",)
    raising.raise_in_caller(error, native.runtime().vgpu_take_unseen_error)


def launch(kernel_address: int, arguments: int, *numbers: int) -> None:
    kernel, (shared, stream, is_cooperative) = native.Kernel.from_address(kernel_address), numbers[6:]
    packed = ctypes.string_at(arguments, kernel.argument_bytes)
    call = launching.Call(kernel, packed, numbers[:3], numbers[3:6], shared % 2**64, bool(is_cooperative))
    launching.check_limits(call)
    streams.of(stream)  # which may be refused
    try:
        launching.submit(call, stream)
    except torch.AcceleratorError as error:
        raise _Thrown from error


def allow_shared_memory(kernel: int, nbytes: int) -> None:
    if not 0 <= nbytes <= (most := cards.profile.shared_memory_per_block):
        raise errors.cuda_error(errors.INVALID_VALUE, f"A block may have {most} bytes of shared memory, not {nbytes}.")
    native.Kernel.from_address(kernel).max_dynamic_shared = nbytes


def occupancy(result: int, threads: int, shared: int) -> None:
    write(result, ctypes.c_int, properties.blocks_per_multiprocessor(max(threads, 1), shared))


def best_occupancy(grid: int, block: int, kernel: int, shared: int, limit: int) -> None:
    most = min(native.Kernel.from_address(kernel).max_threads, limit or properties.MOST_THREADS)
    sizes = [most, *range(most // 32 * 32, 0, -32)]
    threads = max(sizes, key=lambda size: size * properties.blocks_per_multiprocessor(size, shared))
    write(grid, ctypes.c_int, properties.blocks_per_multiprocessor(threads, shared) * cards.profile.multiprocessors)
    write(block, ctypes.c_int, threads)


def count_devices(result: int) -> None:
    write(result, ctypes.c_int, torch.cuda.device_count())


def get_device(result: int) -> None:
    write(result, ctypes.c_int, torch.cuda.current_device())


def set_device(index: int) -> None:
    properties.check_device(index)
    torch.cuda.set_device(index)


def synchronize_device() -> None:
    torch.cuda.synchronize()


def device_properties(result: int, index: int) -> None:
    properties.check_device(index)
    ctypes.memmove(result, bytes(properties.of_card()), ctypes.sizeof(properties.Properties))


def device_attribute(result: int, attribute: int, index: int) -> None:
    properties.check_device(index)
    if attribute not in properties.ATTRIBUTES:
        raise errors.cuda_error(errors.INVALID_VALUE)
    write(result, ctypes.c_int, getattr(properties.of_card(), properties.ATTRIBUTES[attribute]))


def can_access_peer(result: int, index: int, peer: int) -> None:
    for each in (index, peer):
        properties.check_device(each)
    write(result, ctypes.c_int, torch.cuda.can_device_access_peer(index, peer))


def enable_peer_access(peer: int) -> int:
    properties.check_device(peer)
    if (pair := (torch.cuda.current_device(), peer)) in launching.peers:
        return errors.PEER_ALREADY_ENABLED
    if not torch.cuda.can_device_access_peer(*pair):
        return errors.PEER_UNSUPPORTED
    launching.peers.add(pair)
    return 0


_OWN = (
    *(error_text, fail, raise_error, raise_unless_seen, launch, allow_shared_memory, occupancy, best_occupancy),
    *(count_devices, get_device, set_device, synchronize_device, device_properties, device_attribute),
    *(can_access_peer, enable_peer_access),
)
_CALLS: dict[str, Callable[..., int | None]] = {each.__name__: each for each in (*_OWN, *memory.CALLS, *streams.CALLS)}


@tracing.hide
def _answer(name: str, arguments: list[int]) -> int:
    """CUDA's errors become its codes. Any other exception goes through the extension."""
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            torch.cuda.init()
            return _CALLS[name](*arguments) or 0
    except _Thrown as thrown:
        assert thrown.__cause__ is not None
        raise thrown.__cause__ from None
    except torch.OutOfMemoryError as error:
        _last.code, _last.text = errors.OUT_OF_MEMORY, f"\n{error}"
    except torch.AcceleratorError as error:
        _last.code, _last.text = vars(error)["error_code"], str(error)
    return _last.code


@functools.cache
def connect() -> Any:
    """Loads the runtime, so that an extension can load. The result keeps `_answer` registered."""
    cards.vram._handle.pad_blocks(2**63)
    native.runtime().vgpu_connect(library().vgpu_extension_services())
    atexit.register(native.runtime().vgpu_connect, None)  # a static object's destructor may call after Python is gone
    kernels: Any = torch._C._dispatch_library("IMPL", "_vgpu", "")
    kernels.impl("cuda_runtime_call", _PYTHON_KERNEL_KEY, _answer, False)
    return kernels
