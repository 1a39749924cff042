"""Steers `torch.utils.cpp_extension` to our toolkit, and keeps its builds apart from real ones."""

import os
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from vgpu._cuda.extensions import toolkit
from vgpu._cuda.extensions.compiler import refusals
from vgpu._unsupported import Unsupported

_STRIPPING = ("-s", "-Wl,-s", "-Wl,--strip-all", "-Wl,--strip-debug")  # an error names its line from what these remove


def _without_real_toolkit(folders: Iterable[str] | None) -> list[str]:
    return [
        each for each in folders or () if each in toolkit.include_folders() or not Path(each, "cuda_runtime.h").exists()
    ]


def steer_jit(arguments: dict[str, Any]) -> None:
    """Changes the arguments of `_jit_compile`."""
    if arguments["is_standalone"]:
        raise Unsupported("vgpu does not support standalone CUDA programs: its cards exist only in a Python process.")
    folder = Path(arguments["build_directory"], toolkit.build_name())
    folder.mkdir(exist_ok=True)
    arguments["build_directory"] = str(folder)
    arguments["extra_include_paths"] = _without_real_toolkit(arguments["extra_include_paths"])
    given = (flag for flag in arguments["extra_ldflags"] or () if flag not in _STRIPPING)
    arguments["extra_ldflags"] = [shlex.quote(f"-L{toolkit.folder()}"), *given]


def build_extensions(original: Callable[[Any], None], command: Any) -> None:
    """For `setup.py`. Without ninja, setuptools goes by the files' times alone."""
    ours = [each for each in command.extensions if str(toolkit.folder()) in each.library_dirs]
    for extension in ours:
        extension.include_dirs = _without_real_toolkit(extension.include_dirs)
        extension.library_dirs = [str(toolkit.folder()), *extension.library_dirs]
        extension.extra_link_args = [flag for flag in extension.extra_link_args if flag not in _STRIPPING]
    command.build_temp, command.force = os.path.join(command.build_temp, toolkit.build_name()), True
    original(command)
    for extension in ours:  # so that a later build takes it for stale
        if os.path.exists(built := command.get_ext_fullpath(extension.name)):
            os.utime(built, (0, min(map(os.path.getmtime, extension.sources)) - 60))


def run_ninja(original: Callable[..., None], folder: str, verbose: bool, *args: Any, **kwargs: Any) -> None:
    try:
        return original(folder, verbose, *args, **kwargs)
    except RuntimeError as error:
        failure = output = error
    if verbose:  # the output went to the terminal, and only another try can have it
        try:
            return original(folder, False, *args, **kwargs)
        except RuntimeError as error:
            output = error
    _, is_worded, refusal = str(output).partition("vgpu.Unsupported: ")
    if text := refusal.partition("\nninja: ")[0] if is_worded else refusals.explain(str(output)):
        raise Unsupported(text) from None
    raise failure
