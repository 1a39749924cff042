"""Lets a `torch.library.custom_op` without tensor operands reach the device.

Torch picks such an op's kernel in Python, and refuses a device that the op was not registered for.
"""

from typing import Any

import torch
from torch._library import custom_ops, utils

from vgpu import _patching
from vgpu._backend import pools
from vgpu._backend.overrides import BACKEND, overriding


def _admit_device(definition: Any, position: int) -> None:
    op = definition._opoverload
    original_kernel = torch.library.get_kernel(op, "BackendSelect")
    ours = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, BACKEND))

    def select(keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        device = args[position] if position < len(args) else kwargs.get("device")
        if device is not None and device.type == pools.NAME:
            return op.redispatch(ours, *args, **kwargs)
        return original_kernel.call_boxed(keys, *args, **kwargs)

    with overriding():
        definition._lib.m.impl(definition._name, "BackendSelect", select, True)


def _register(original: Any, definition: Any, position: int) -> None:
    original(definition, position)
    _admit_device(definition, position)


def install() -> None:
    why = "a custom op with no tensor operand reaches the device"
    _patching.wrap(custom_ops.CustomOpDef, "_register_backend_select_dispatcher", _register, why)
    for definition in list(custom_ops.OPDEFS.values()):
        schema = definition._opoverload._schema
        position = utils.get_device_arg_index(schema)
        if position is not None and not utils.has_tensor_arg(schema) and any(definition._backend_fns):  # None is all
            _admit_device(definition, position)
