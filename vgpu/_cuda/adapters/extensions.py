"""Keeps CUDA machine code from running: torch's own, and that of an extension which nvcc has built."""

import functools
import os
import re
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from vgpu import _patching
from vgpu._cuda import unsupported
from vgpu._cuda.driver import mentions
from vgpu._cuda.ops import built_in
from vram._driver import _libcuda

BUILT_HERE = "built-under-vgpu-and-runs-only-there-"  # begins the name of the runtime that our own builds link to

_seen: set[tuple[str, str]] = set()
_undefined: set[str] = set()  # ops that have a kernel, and whose schema a library's Python code will give later


def _replace_new_kernels() -> None:
    """A kernel that Python registered stays, since it may be made of torch's ops. The others give way to the CPU's."""
    from vgpu._backend import routes
    from vgpu.bridge._recipe import Recipe, When

    new = {entry for entry in built_in.registered() - _seen if "::" in entry[0]}
    dump = torch._C._dispatch_dump
    _undefined.clear()
    _undefined.update(op for op, _ in new if "\nschema: (none)" in dump(op))
    new = {entry for entry in new if entry[0] not in _undefined}
    _seen.update(new)
    native = {
        (op, prefix): Recipe(checked_when=When.ALWAYS)
        for op, prefix in new
        if not re.search(rf"^{prefix}CUDA: registered (by vgpu|at \S+\.py:|at /dev/null)", dump(op), re.MULTILINE)
    }
    routes.register(native, "CUDA")


def _note_loaded(library: str) -> None:
    """The kernels of an extension that was built under vgpu can run."""
    if os.path.isfile(library) and mentions(library, BUILT_HERE.encode()):
        _seen.update(entry for entry in built_in.registered() if entry[0] not in _undefined)
    _replace_new_kernels()


def _load_library(original: Callable[..., None], ops: object, path: str) -> None:
    original(ops, path)
    _libcuda.hook_new_libraries()
    _note_loaded(os.fspath(path))


def _explaining(module: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if not re.search("(CUDA|NVIDIA) driver", str(error)):
                raise
        unsupported.refusal(
            f"prebuilt CUDA extensions: {module}.{function.__name__} needs a real card. Build it from its source with "
            "`vgpu run pip install --no-build-isolation --no-cache-dir`"
        )()

    return call


def _exec_module(original: Callable[..., None], loader: ExtensionFileLoader, module: ModuleType) -> None:
    """A compiled module may register kernels as it is imported, or ask the driver from its own functions."""
    original(loader, module)
    if mentions(loader.path, b"libtorch"):
        _note_loaded(loader.path)
    for name, value in list(vars(module).items()) if mentions(loader.path, b"libc10_cuda") else []:
        if isinstance(value, BuiltinFunctionType):
            _patching.replace(module, name, _explaining(module.__name__, value), "its error would not name it")


def _define(original: Callable[..., str], library: torch.library.Library, *args: Any, **kwargs: Any) -> str:
    name = original(library, *args, **kwargs)
    if _undefined and any(op.partition(".")[0] == f"{library.ns}::{name}" for op in _undefined):
        _replace_new_kernels()
    return name


def install() -> None:
    _seen.update(built_in.kernels)
    why = "an extension's CUDA kernels give way to its CPU ones"
    _patching.wrap(ExtensionFileLoader, "exec_module", _exec_module, why)
    _patching.wrap(torch.library.Library, "define", _define, why)
    _patching.wrap(type(torch.ops), "load_library", _load_library, why)
