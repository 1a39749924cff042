"""What the bridge is told of an op. csrc/core/plan.h has the same definitions."""

import ctypes
import enum
from ctypes import c_bool, c_int32, c_uint32, c_uint64


class Route(enum.IntEnum):
    HOST = 0
    DEVICE = 1
    HOST_BY_ENTRY = 2


class When(enum.IntFlag):
    NEVER = 0
    ALWAYS = 1
    DETERMINISTIC = 2
    REPORTING_SYNCS = 4
    MIXED_FLOATS = 8
    MIXED_DEVICES = 16  # which always holds for the host route
    LARGE = 32  # an operand has more elements than an int32 can count


class Temporaries(enum.IntEnum):
    """When a card's kernel may take memory besides its results, by the layout of a large operand."""

    NEVER = 0
    ALWAYS = 1
    UNLESS_DENSE = 2
    UNLESS_CONTIGUOUS = 3


class Recipe(ctypes.Structure):
    """Sets of dtypes, arguments and results are bit masks. Only a card uses more than `route` and `any_device`."""

    _fields_ = (
        ("route", c_int32),
        ("checked_when", c_uint32),  # these conditions send a call to CUDA's rules
        ("any_device", c_uint64),  # arguments that may be on the CPU
        ("checked_dtypes", c_uint64),  # so do operands of these dtypes
        ("widened_dtypes", c_uint64),  # are computed in a wider dtype
        ("python_kernel_dtypes", c_uint64),  # go to our Python kernel
        ("wide_arguments", c_uint64),  # are in the wider dtype already
        ("wide_results", c_uint32),  # stay in it
        ("host_results", c_uint32),  # stay on the CPU
        ("right_factor", c_int32),  # of a matrix product that is not widened for one row; 0 if there is none
        ("temporaries", c_int32),
        ("python_kernel", c_bool),  # every call goes to our Python kernel
        ("uses_blas", c_bool),
        ("is_one_launch", c_bool),  # on a card, though here it reaches the host route in pieces
    )
