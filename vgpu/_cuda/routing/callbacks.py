"""The Python functions that the bridge shows a call to (`tell_python` in csrc/card/rules.cpp)."""

from collections.abc import Callable
from typing import Any

import torch

from vgpu._backend.routes import schema_of
from vgpu._cuda import kernels, rules, temporaries
from vgpu._cuda.ops.op_call import Call

LISTENERS: dict[str, Callable[[Call], list[int] | None]] = {"check": rules.check, "size_scratch": temporaries.of}

_library = torch.library.Library("_vgpu", "IMPL")


def _tell(what: str, name: str, overload: str, values: list[Any]) -> list[int] | None:
    op = name.removeprefix("aten::") + (f".{overload}" if overload else "")
    with torch._C.DisableTorchFunction():
        return LISTENERS[what](Call(op, schema_of(op), values))


def install() -> None:
    _library.impl("tell", _tell, kernels.KEY)
