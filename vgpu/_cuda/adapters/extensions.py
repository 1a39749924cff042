"""Keeps CUDA machine code from running: torch's own, an extension's, and Triton's."""

import functools
import re
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from vgpu._cuda import unsupported
from vgpu._cuda.driver import mentions
from vram._driver import _libcuda

_PREFIXES = ("", "Sparse", "SparseCsr", "NestedTensor", "Quantized")

built_in: set[tuple[str, str]] = set()  # the kernels of torch's own libraries, by op and the prefix of the key
_seen: set[tuple[str, str]] = set()
_undefined: set[str] = set()  # ops that have a kernel, and whose schema a library's Python code will give later


def _kernels() -> set[tuple[str, str]]:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    return {(op.removeprefix("aten::"), prefix) for prefix in _PREFIXES for op in registered(f"{prefix}CUDA")}


def note_built_in_kernels() -> None:
    """Call it before any Python code has registered a kernel."""
    built_in.update(_kernels())


def _replace_new_kernels() -> None:
    """A kernel that Python registered stays, since it may be made of torch's ops. The others give way to the CPU's."""
    from vgpu._backend import routes
    from vgpu.bridge._recipe import Recipe, When

    new = {entry for entry in _kernels() - _seen if "::" in entry[0]}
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


def _then_replace(load: Callable[..., Any]) -> Callable[..., Any]:
    def load_and_replace(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        _libcuda.hook_new_libraries()
        _replace_new_kernels()
        return loaded

    return load_and_replace


def _explaining(module: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if not re.search("(CUDA|NVIDIA) driver", str(error)):
                raise
        unsupported.refusal(f"CUDA extensions: {module}.{function.__name__} needs a real card")()

    return call


def _watch_extensions() -> None:
    """A compiled module may register kernels as it is imported, or ask the driver from its own functions."""
    execute = ExtensionFileLoader.exec_module

    def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        if mentions(loader.path, b"libtorch"):
            _replace_new_kernels()
        for name, value in list(vars(module).items()) if mentions(loader.path, b"libc10_cuda") else []:
            if isinstance(value, BuiltinFunctionType):
                vars(module)[name] = _explaining(module.__name__, value)

    ExtensionFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]


def _watch_definitions() -> None:
    define = torch.library.Library.define

    @functools.wraps(define)
    def define_and_replace(library: torch.library.Library, *args: Any, **kwargs: Any) -> Any:
        name = define(library, *args, **kwargs)
        if _undefined and any(op.partition(".")[0] == f"{library.ns}::{name}" for op in _undefined):
            _replace_new_kernels()
        return name

    torch.library.Library.define = define_and_replace  # type: ignore[method-assign,assignment]


def _refuse_triton(jit: ModuleType) -> None:
    jit.JITFunction.run = unsupported.refusal(unsupported.TRITON)


def _refuse_autotuning(autotuner: ModuleType) -> None:
    autotuner.Autotuner.run = unsupported.refusal(unsupported.TRITON)


def _refuse_building(cpp_extension: ModuleType) -> None:
    build = cpp_extension._jit_compile

    def build_without_cuda(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(cpp_extension._is_cuda_file, [sources] if isinstance(sources, str) else sources)):
            unsupported.refusal(f"CUDA extensions such as {name!r}: their device code cannot run without a card")()
        return _then_replace(build)(name, sources, *args, **kwargs)

    vars(cpp_extension)["_jit_compile"] = build_without_cuda


def install() -> None:
    from wrapt import register_post_import_hook

    _seen.update(built_in)
    _watch_extensions()
    _watch_definitions()
    type(torch.ops).load_library = _then_replace(type(torch.ops).load_library)  # type: ignore[method-assign]
    vars(torch.cuda)["_compile_kernel"] = unsupported.refusal("compiling CUDA source code")
    register_post_import_hook(_refuse_building, "torch.utils.cpp_extension")
    register_post_import_hook(_refuse_triton, "triton.runtime.jit")
    register_post_import_hook(_refuse_autotuning, "triton.runtime.autotuner")
