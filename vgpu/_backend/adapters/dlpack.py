"""DLPack. A vgpu tensor is exported as host memory, which stays pinned until its consumer lets go.

A card's tensor says that it is on CUDA, as torch has it.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import dlpack

from vgpu._backend import host_view, pools
from vgpu._backend.adapters.safetensors_files import replace_everywhere
from vgpu.bridge._library import library


def check_has_plain_memory(tensor: torch.Tensor, error: type[Exception]) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise error("a sparse or nested tensor is not one array: pass its parts, such as tensor.values()")
    if tensor.is_conj() or tensor.is_neg():
        raise error("this tensor's memory does not hold its values: pass tensor.resolve_conj().resolve_neg()")
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) and not pools.address_of_pool(tensor):
        raise error(f"a {type(tensor).__name__} has no memory of its own: pass the plain tensor inside it")


def _is_ours(value: object) -> bool:
    with torch._C.DisableTorchFunction():
        return isinstance(value, torch.Tensor) and value.device.type == pools.NAME


def _as_host_memory(export: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(export)
    def to_dlpack(data: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(data):
            with torch._C.DisableTorchFunction():
                check_has_plain_memory(data, BufferError)
            data = host_view.lend(data, writable=not (kwargs.get("read_only") or kwargs.get("copy")))
        return export(data, *args, **kwargs)

    return to_dlpack


def _onto_the_device(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(original)
    def from_dlpack(ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> torch.Tensor:
        if _is_ours(ext_tensor) and device is not None and torch.device(device).type == pools.NAME:
            original(ext_tensor)  # raises if it cannot be exported
            if pools.parse_device(device) == ext_tensor.device:
                result: torch.Tensor = ext_tensor.detach()
                return result.clone() if copy else result
        return original(ext_tensor, device=device, copy=copy)

    return from_dlpack


def _report_host_memory() -> None:
    original = torch.Tensor.__dlpack_device__

    @functools.wraps(original)
    def dlpack_device(self: torch.Tensor) -> Any:
        if not torch.overrides.has_torch_function_unary(self) and _is_ours(self):
            return dlpack.DLDeviceType.kDLCPU, 0
        return original(self)

    torch.Tensor.__dlpack_device__ = dlpack_device  # type: ignore[method-assign]
    if wrapper := getattr(dlpack, "ReadOnlyTensorWrapper", None):
        wrapper._DLPACK_ALLOWED |= {dlpack_device}


def adapt_c_tables() -> None:
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    for name in ("_dlpack_exchange_api", "_const_dlpack_exchange_api"):
        if hasattr(torch._C, name):
            library().vgpu_adapt_exchange_table(address_in(getattr(torch._C, name)(), b"dlpack_exchange_api"))


def install() -> None:
    for export in (torch._C._to_dlpack, torch._C._to_dlpack_versioned):
        replace_everywhere(export, _as_host_memory(export))
    replace_everywhere(dlpack.from_dlpack, _onto_the_device(dlpack.from_dlpack))
    _report_host_memory()
    adapt_c_tables()
