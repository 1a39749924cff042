"""Notices that a program builds or loads CUDA C++ of its own, and only then imports `extensions` to do it."""

import ctypes
import inspect
import os
import re
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from vgpu import _patching
from vgpu._cuda.adapters.extensions import BUILT_HERE

_WHY = "CUDA C++ is built for the host"


def _jit_compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from torch.utils.cpp_extension import _is_cuda_file

    call = inspect.signature(original).bind(*args, **kwargs)
    with_cuda = call.arguments["with_cuda"]
    if any(map(_is_cuda_file, call.arguments["sources"])) if with_cuda is None else with_cuda:
        from vgpu._cuda.extensions import building

        building.steer_jit(call.arguments)
    return original(*call.args, **call.kwargs)


def _paths(original: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    paths = original(*args, **kwargs)
    if (args[0] if args else kwargs.get("device_type")) != "cuda":
        return paths
    from vgpu._cuda.extensions import toolkit

    return [*(toolkit.include_folders() if original.__name__ == "include_paths" else [str(toolkit.folder())]), *paths]


def _build_extensions(original: Callable[[Any], None], command: Any) -> None:
    if not any("cudart" in extension.libraries for extension in command.extensions):
        return original(command)
    from vgpu._cuda.extensions import building

    building.build_extensions(original, command)


def _run_ninja_build(original: Callable[..., None], build_directory: str, *args: Any, **kwargs: Any) -> None:
    if not re.search(r"/vgpu-(checked|fast)-\w+/?$", build_directory):
        return original(build_directory, *args, **kwargs)
    from vgpu._cuda.extensions import building

    building.run_ninja(original, build_directory, *args, **kwargs)


def _compile_kernel(_: object, *args: Any, **kwargs: Any) -> Any:
    from vgpu._cuda.extensions import nvrtc

    return nvrtc.compile_kernel(*args, **kwargs)


def _load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """One of our builds does not load until the runtime has been, and its error names that."""
    try:
        return original(*args, **kwargs)
    except (ImportError, OSError) as error:
        if not str(error).startswith(BUILT_HERE):
            raise
        failure = error
    from vgpu._cuda.extensions import toolkit
    from vgpu._cuda.extensions.runtime import api

    if toolkit.runtime_name() not in str(failure):
        raise type(failure)("This CUDA extension was built under another version of vgpu. Build or install it again.")
    api.connect()
    return original(*args, **kwargs)


def _adapt(module: ModuleType) -> None:
    _patching.replace(module, "CUDA_HOME", str(Path(__file__).parent / "extensions" / "cuda_home"), _WHY)
    _patching.replace(module, "CUDNN_HOME", None, _WHY)
    _patching.wrap(module, "_jit_compile", _jit_compile, _WHY)
    _patching.wrap(module, "include_paths", _paths, _WHY)
    _patching.wrap(module, "library_paths", _paths, _WHY)
    _patching.wrap(module, "_run_ninja_build", _run_ninja_build, "a build that meets a limit of vgpu's says so")
    # From torch 2.14 on, the class's own name imports setuptools' build commands.
    command = vars(module).get("_BUILD_EXTENSION_CLASS") or _patching.original(module, "BuildExtension")
    _patching.wrap(command, "build_extensions", _build_extensions, _WHY)
    os.environ.pop("PYTORCH_NVCC", None)  # it would name the real one


def install() -> None:
    why = "an extension that was built under vgpu needs its runtime"
    _patching.wrap(ExtensionFileLoader, "create_module", _load, why)
    _patching.wrap(ctypes.CDLL, "__init__", _load, why)
    _patching.wrap(torch.cuda, "_compile_kernel", _compile_kernel, _WHY)
    _patching.on_import("torch.utils.cpp_extension", _adapt)
