"""Dtypes, as torch's C++ numbers and names them."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

_SCALAR_TYPES = {
    torch.uint8: (0, "Byte"),
    torch.int8: (1, "Char"),
    torch.int16: (2, "Short"),
    torch.int32: (3, "Int"),
    torch.int64: (4, "Long"),
    torch.float16: (5, "Half"),
    torch.float32: (6, "Float"),
    torch.float64: (7, "Double"),
    torch.complex32: (8, "ComplexHalf"),
    torch.complex64: (9, "ComplexFloat"),
    torch.complex128: (10, "ComplexDouble"),
    torch.bool: (11, "Bool"),
    torch.bfloat16: (15, "BFloat16"),
    torch.float8_e5m2: (23, "Float8_e5m2"),
    torch.float8_e4m3fn: (24, "Float8_e4m3fn"),
}

NUMBERS = {dtype: number for dtype, (number, _) in _SCALAR_TYPES.items()}
_C_NAMES = {torch.half: "c10::Half", torch.bfloat16: "c10::BFloat16", torch.float: "float", torch.double: "double"}


def name_of(dtype: torch.dtype) -> str:
    return _SCALAR_TYPES[dtype][1] if dtype in _SCALAR_TYPES else str(dtype)


def c_name_of(dtype: torch.dtype) -> str:
    return _C_NAMES.get(dtype) or name_of(dtype)
