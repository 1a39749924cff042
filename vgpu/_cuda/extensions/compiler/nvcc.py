"""Takes nvcc's command line, and compiles one .cu file for the host: preprocess, translate, compile."""

import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vgpu import _machine
from vgpu._cuda.extensions import toolkit
from vgpu._cuda.extensions.compiler import host_headers, host_pass, refusals
from vgpu._cuda.extensions.compiler.translation import translate
from vgpu.bridge._build import find_torch
from vgpu.bridge._compiler import find_compiler

# The options that take a value and matter here, by their other spellings. Any other is for the card's compiler.
_SPELLINGS = {
    "-I": "--include-path",
    "-isystem": "--system-include",
    "-D": "--define-macro",
    "-U": "--undefine-macro",
    "-include": "--pre-include",
    "-std": "--std",
    "-o": "--output-file",
    "-MF": "--dependency-output",
    "-Xcompiler": "--compiler-options",
    "-gencode": "--generate-code",
    "-arch": "--gpu-architecture",
}
_OPTIONS = {spelling: option for option, long in _SPELLINGS.items() for spelling in (option, long)}
_HOST_FLAGS = ("-D", "-U", "-I", "-fopenmp", "-fvisibility", "-march", "-mavx", "-mf", "-msse")

# Kernels pun types and overflow freely. An extension's functions bind to each other, so that they can be inlined.
# With -fsanitize=unreachable, a function that lacks its `return` comes back all the same, as it does with nvcc.
_FLAGS = """
    -O2 -g1 -fPIC -fpermissive -Wno-narrowing -fwrapv -fno-strict-aliasing -fno-math-errno -fno-plt
    -fno-semantic-interposition -fsanitize=unreachable -fno-show-column -fmax-errors=20
"""
_CHECKS = """
    -fsanitize=thread,alignment,integer-divide-by-zero,float-cast-overflow,shift-exponent -fno-optimize-sibling-calls
    --param=tsan-instrument-func-entry-exit=0 --param=tsan-distinguish-volatile=1
"""


@dataclass
class Command:
    source: str | None = None
    output: str | None = None
    standard: str = "c++17"
    includes: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # for the host's compiler
    dependencies: str | None = None
    is_relocatable: bool = False  # its device code may use another file's
    architectures: list[int] = field(default_factory=list)


def _options(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    rest = iter(arguments)
    for argument in rest:
        name, is_joined, value = argument.partition("=")
        if name in _OPTIONS:
            yield _OPTIONS[name], value if is_joined else next(rest, "")
        elif short := next((each for each in ("-I", "-D", "-U", "-isystem") if argument.startswith(each)), None):
            yield short, argument.removeprefix(short)
        elif argument.endswith((".cu", ".cuh")) and not argument.startswith("-"):
            yield "source", argument


def parse(arguments: Sequence[str]) -> Command:
    command = Command(
        is_relocatable=bool(
            re.search(r"(^| )(-dc\b|--device-c\b|(-rdc|--relocatable-device-code)[ =]true)", " ".join(arguments))
        )
    )
    for option, value in _options(arguments):
        if option in ("-I", "-isystem"):
            command.includes += [option, value]
        elif option in ("-D", "-U", "-include"):
            command.flags += [option, value]
        elif option == "-Xcompiler":
            words = (word for part in value.split(",") for word in shlex.split(part))
            command.flags += [word for word in words if word.startswith(_HOST_FLAGS)]
        elif option in ("-gencode", "-arch"):
            command.architectures += map(int, re.findall(r"(?:compute|sm)_(\d+)", value))
        elif option == "-std":
            command.standard = "c++17" if value in ("c++11", "c++14") else value  # the least that our headers need
        else:
            setattr(command, {"source": "source", "-o": "output", "-MF": "dependencies"}[option], value)
    return command


def _include_flags(command: Command) -> list[str]:
    """Ours come first, and a real toolkit's are left out. Torch's count as the system's, and so get no lockstep."""
    flags = [flag for folder in toolkit.include_folders() for flag in ("-isystem", folder)]
    for option, folder in zip(command.includes[::2], command.includes[1::2], strict=True):
        if not Path(folder, "cuda_runtime.h").exists():
            flags += ["-isystem" if Path(folder).is_relative_to(find_torch().folder) else option, folder]
    return flags


def _macros(command: Command) -> list[str]:
    """For the device's pass, with the architecture whose code the card would run."""
    major, minor = _machine.inherited().profile.capability
    own = 10 * major + minor
    architecture = 10 * max((each for each in command.architectures if each <= own), default=own)
    version = toolkit.cuda_version()
    macros = {
        "__CUDACC__": 1,
        "__NVCC__": 1,
        "__CUDA_ARCH__": architecture,
        "__CUDA_ARCH_LIST__": architecture,
        "__CUDACC_VER_MAJOR__": version[0],
        "__CUDACC_VER_MINOR__": version[1],
        "__CUDACC_VER_BUILD__": 0,
        "VGPU_CHECKED": int(toolkit.is_checked()),
    }
    return [f"-D{name}={value}" for name, value in macros.items()]


class BuildError(Exception):
    """Its text is the compiler's output."""


def _run(arguments: list[str], source: str = "") -> str:
    options = {"capture_output": True, "encoding": "utf-8", "errors": "surrogateescape"}
    result = subprocess.run([*find_compiler(), *arguments], input=source, **options)  # type: ignore[call-overload]
    # nvcc forgives much of what -fpermissive does, but not this.
    if result.returncode or re.search(r"warning: invalid conversion .*-fpermissive", result.stderr):
        raise BuildError(result.stderr)
    return str(result.stdout)


def _preprocess(command: Command, source: str) -> str:
    # Tracking macros would put line markers in the middle of declarations.
    flags = ["-E", "-w", "-ftrack-macro-expansion=0", "-include", "cuda_runtime.h", *_include_flags(command)]
    flags += [f"-std={command.standard}", *_macros(command), *command.flags, "-xc++", source]
    dependencies = ["-MD", "-MF", command.dependencies, "-MT", str(command.output)] if command.dependencies else []
    text = _run(flags + dependencies)
    return host_pass.merged(text, _run([*flags, "-U__CUDA_ARCH__"])) if host_pass.is_needed(text) else text


def compile_object(command: Command) -> None:
    source = _preprocess(command, command.source) if command.source else ""
    if refusal := refusals.refuse_libraries(source):
        raise BuildError(refusal)
    flags = [*_FLAGS.split(), *_CHECKS.split() * toolkit.is_checked()]
    arguments = [
        *flags,
        f"-std={command.standard}",
        *command.flags,
        "-c",
        "-xc++-cpp-output",
        "-",
        "-o",
        str(command.output),
    ]
    source = host_headers.unoptimized(source, str(find_torch().folder))
    _run(arguments, translate(source, is_checked=toolkit.is_checked(), is_relocatable=command.is_relocatable))


def main(arguments: Sequence[str]) -> int:
    if "--version" in arguments or "-V" in arguments:
        release = "{}.{}".format(*toolkit.cuda_version())
        print(
            "nvcc: vgpu's stand-in, which compiles for the host\n"
            f"Cuda compilation tools, release {release}, V{release}.0"
        )
        return 0
    command = parse(arguments)
    try:
        if {"-dlink", "--device-link"}.isdisjoint(arguments):  # that step has nothing to do, and makes an empty object
            if {"-c", "--compile", "-dc", "--device-c"}.isdisjoint(arguments) or not command.source:
                raise BuildError("error: vgpu does not support nvcc for anything but one .cu file's object (-c)")
            command.output = command.output or Path(command.source).with_suffix(".o").name
        compile_object(command)
    except BuildError as error:
        refusal = refusals.explain(str(error))
        print(f"vgpu.Unsupported: {refusal}" if refusal else error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
