"""The bridge's exported functions (csrc/exports.cpp), loaded with ctypes."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_uint64, c_void_p
from typing import Any

from vgpu.bridge._build import BridgeError, find_or_build

_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "vgpu_install": (c_char_p, [c_void_p]),
    "vgpu_route": (c_char_p, [c_char_p, c_char_p, c_char_p, c_int, c_uint64]),
    "vgpu_bind": (c_char_p, [c_int, c_void_p]),
    "vgpu_set_default_generator": (None, [c_void_p]),
    "vgpu_pool_of": (c_void_p, [c_void_p]),
    "vgpu_push_placement": (None, [c_void_p, c_int, c_bool]),
    "vgpu_pop_placement": (None, []),
}


def _raise_if_failed(message: Any, *_: object) -> Any:
    if message is not None:
        raise RuntimeError(message.decode(errors="replace"))


@functools.cache
def library() -> ctypes.CDLL:
    """The loaded bridge. Torch's own libraries must be loaded already."""
    path = find_or_build()
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise BridgeError(
            f"vgpu could not load its bridge: {error}. Delete {path} to have it built again, or set VGPU_CACHE_DIR "
            "to a folder that allows executable files."
        ) from error
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
        if result is c_char_p:
            function.errcheck = _raise_if_failed
    return loaded


@contextmanager
def placement(pool: int, index: int, *, forced: bool) -> Iterator[None]:
    """Send this thread's new tensors on a device to `pool`: all if `forced`, else those with no operand."""
    library().vgpu_push_placement(pool, index, forced)
    try:
        yield
    finally:
        library().vgpu_pop_placement()
