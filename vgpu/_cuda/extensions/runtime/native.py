"""The runtime's library, and the structs that it shares with Python: see abi.h and csrc/launch.h."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p

from vgpu._cuda.extensions import toolkit

POINTER_FLAG, TO_CONSTANT, TO_NUMBERS = 1, 2, 4
RACE, DOUBT, FAULT = -2, -1, 0  # the other kinds of finding are CUDA's error codes

Dimensions = c_uint32 * 3


class Parameter(ctypes.Structure):
    _fields_ = (("offset", c_uint32), ("nbytes", c_uint32), ("flags", c_uint32))


class Kernel(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("parameter_names", c_char_p),
        ("run", c_void_p),
        ("parameters", POINTER(Parameter)),
        *((name, c_uint32) for name in ("parameter_count", "argument_bytes", "max_threads", "is_checked")),
        ("max_dynamic_shared", c_int),
        ("needs_lockstep", c_uint32),
    )

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """The members of a parameter pack share its name."""
        names = self.parameter_names.decode().split()
        return [(names[min(i, len(names) - 1)], self.parameters[i]) for i in range(self.parameter_count)]


class Operand(ctypes.Structure):
    _fields_ = (
        ("address", c_size_t),
        ("nbytes", c_size_t),
        ("name", c_char_p),
        ("foreign_card", c_size_t),
        *((name, c_size_t) for name in ("read_begin", "read_end", "write_begin", "write_end")),
    )


class Finding(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("kind", "thread", "other_thread")),
        ("block", c_int64),
        ("place", c_size_t),
        ("other_place", c_size_t),
        ("text", ctypes.c_char * 400),
    )


class Job(ctypes.Structure):
    _fields_ = (
        ("kernel", POINTER(Kernel)),
        ("arguments", c_char_p),
        ("grid", Dimensions),
        ("block", Dimensions),
        ("dynamic_shared", c_size_t),
        ("shared_limit", c_size_t),
        ("operands", POINTER(Operand)),
        ("operand_count", c_size_t),
        *((name, c_uint32) for name in ("cores", "resident_blocks", "is_cooperative", "finding_count")),
        ("findings", Finding * 16),
    )


_SIGNATURES = {
    "vgpu_connect": (None, [c_void_p]),
    "vgpu_run": (c_char_p, [POINTER(Job)]),
    "vgpu_find_pointers": (c_size_t, [c_void_p, c_size_t, c_void_p, c_size_t]),
    "vgpu_find_variables": (None, [c_void_p, c_void_p]),
    "vgpu_find_library": (c_char_p, [c_void_p, c_void_p]),
    "vgpu_kernel_at": (POINTER(Kernel), [c_void_p]),
    "vgpu_take_unseen_error": (ctypes.c_bool, []),
}


@functools.cache
def runtime() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(toolkit.folder() / toolkit.runtime_name()))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded
