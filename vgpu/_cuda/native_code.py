"""Keeps CUDA machine code from running: torch's own, an extension's, and Triton's."""

import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from vgpu._cuda.runtime import unsupported

_PREFIXES = ("", "Sparse", "SparseCsr", "NestedTensor", "Quantized")

built_in: set[tuple[str, str]] = set()  # the kernels of torch's own libraries, by op and the prefix of the key
_seen: set[tuple[str, str]] = set()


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
    _seen.update(new)
    native = {
        (op, prefix): Recipe(checked_when=When.ALWAYS)
        for op, prefix in new
        if not re.search(rf"^{prefix}CUDA: registered (by vgpu|at \S+\.py:|at /dev/null)", _dump(op), re.MULTILINE)
    }
    routes.register(native, "CUDA")


def _dump(op: str) -> str:
    return torch._C._dispatch_dump(op)


def _then_replace(load: Callable[..., Any]) -> Callable[..., Any]:
    def load_and_replace(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        _replace_new_kernels()
        return loaded

    return load_and_replace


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
    type(torch.ops).load_library = _then_replace(type(torch.ops).load_library)  # type: ignore[method-assign]
    vars(torch.cuda)["_compile_kernel"] = unsupported.refusal("compiling CUDA source code")
    register_post_import_hook(_refuse_building, "torch.utils.cpp_extension")
    register_post_import_hook(_refuse_triton, "triton.runtime.jit")
    register_post_import_hook(_refuse_autotuning, "triton.runtime.autotuner")
