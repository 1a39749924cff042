"""DLPack. A vgpu tensor is exported as host memory, which stays pinned until its consumer lets go.

A card's tensor says that it is on CUDA, as torch has it.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import dlpack

from vgpu import _patching
from vgpu._backend import host_view, pools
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


def _to_dlpack(original: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_ours(data):
        with torch._C.DisableTorchFunction():
            check_has_plain_memory(data, BufferError)
        data = host_view.lend(data, writable=not (kwargs.get("read_only") or kwargs.get("copy")))
    return original(data, *args, **kwargs)


def _from_dlpack(original: Callable[..., Any], ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> Any:
    if _is_ours(ext_tensor) and device is not None and torch.device(device).type == pools.NAME:
        original(ext_tensor)  # raises if it cannot be exported
        if pools.parse_device(device) == ext_tensor.device:
            return ext_tensor.detach().clone() if copy else ext_tensor.detach()
    return original(ext_tensor, device=device, copy=copy)


def _dlpack_device(original: Callable[..., Any], tensor: torch.Tensor) -> Any:
    if not torch.overrides.has_torch_function_unary(tensor) and _is_ours(tensor):
        return dlpack.DLDeviceType.kDLCPU, 0
    return original(tensor)


def adapt_c_tables() -> None:
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    for name in ("_dlpack_exchange_api", "_const_dlpack_exchange_api"):
        if hasattr(torch._C, name):
            library().vgpu_adapt_exchange_table(address_in(getattr(torch._C, name)(), b"dlpack_exchange_api"))


def install() -> None:
    why = "DLPack's consumers get the device's tensors as pinned host memory"
    for name in ("_to_dlpack", "_to_dlpack_versioned"):
        _patching.wrap(torch._C, name, _to_dlpack, why, everywhere=True)
    _patching.wrap(dlpack, "from_dlpack", _from_dlpack, why, everywhere=True)
    _patching.wrap(torch.Tensor, "__dlpack_device__", _dlpack_device, why)
    if wrapper := getattr(dlpack, "ReadOnlyTensorWrapper", None):  # from torch 2.14 on
        allowed = _patching.original(wrapper, "_DLPACK_ALLOWED") | {torch.Tensor.__dlpack_device__}
        _patching.replace(wrapper, "_DLPACK_ALLOWED", allowed, why)
    adapt_c_tables()
