"""The C table of vram.h, called as the bridge calls it: without the GIL."""

import ctypes
import re
from types import SimpleNamespace

from tests.helpers import ROOT
from vram._handles import API_ADDRESS


class Error(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int), ("os_errno", ctypes.c_int), ("text", ctypes.c_char * 1024))


def _type(declaration):
    if "*" in declaration:
        return ctypes.c_void_p
    return {"void": None, "int": ctypes.c_int}.get(declaration.split()[0], ctypes.c_uint64)


def _functions():
    declarations = re.findall(r"^  (\S+) \(\*(\w+)\)\((.*)\);", (ROOT / "vram" / "vram.h").read_text(), re.M)
    addresses = (ctypes.c_void_p * len(declarations)).from_address(API_ADDRESS)
    for (result, name, arguments), address in zip(declarations, addresses, strict=True):
        yield name, ctypes.CFUNCTYPE(_type(result), *map(_type, arguments.split(", ")))(address)


api = SimpleNamespace(**dict(_functions()))
