"""Finds the bridge that matches the installed torch, or builds it. Never imports torch."""

import functools
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

import vram

SUPPORTED_TORCH = ("2.13", "2.14")
PREBUILT = Path(__file__).parent / "prebuilt"

_SOURCES = Path(__file__).parent / "csrc"
_VRAM_HEADER = Path(vram.__file__).parent / "vram.h"

# Reading torch's headers is most of the work, so the sources are compiled as two units, side by side.
# The first has the path of every op, so that the compiler can inline along it.
_UNITS = (
    ("devices", "memory", "scratch", "aliases", "host_call", "kernel", "card", "rules", "widen", "shapes"),
    (
        *("guard", "generator", "card_generator", "pinned", "hooks", "layouts", "forecast", "native", "autocast"),
        *("views", "collectives", "exports"),
    ),
)
_COMPILE_FLAGS = (
    "-std=c++20",
    "-O2",
    "-DNDEBUG",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-plt",
    "-DAT_PER_OPERATOR_HEADERS",
    "-w",
)


class BridgeError(RuntimeError):
    """The bridge cannot be built or loaded. The text says what to do."""


class Torch(NamedTuple):
    folder: Path
    version: str
    build: str  # differs between any two builds of a version


@functools.cache
def find_torch() -> Torch:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BridgeError(f"vgpu needs torch, which is not installed. {_torch_advice()}")
    folder = Path(spec.origin).parent
    build = (folder / "version.py").read_text()
    match = re.search(r"__version__ = ['\"]([^'\"]+)", build)
    version = match[1] if match else "of an unknown version"
    if ".".join(version.split(".")[:2]) not in SUPPORTED_TORCH:
        raise BridgeError(
            f"vgpu supports torch {' and '.join(SUPPORTED_TORCH)}, not torch {version}. {_torch_advice()}"
        )
    return Torch(folder, version, build)


def _torch_advice() -> str:
    return f"Run: pip install 'torch=={SUPPORTED_TORCH[-1]}.*'"


def cache_folder() -> Path:
    if chosen := os.environ.get("VGPU_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "vgpu"


def library_name(torch: Torch) -> str:
    digest = hashlib.sha256(repr((torch.build, platform.libc_ver()[0], _COMPILE_FLAGS)).encode())
    for source in [*sorted(_SOURCES.iterdir()), _VRAM_HEADER]:
        digest.update(source.read_bytes())
    return f"bridge-torch{torch.version}-{sys.platform}-{platform.machine()}-{digest.hexdigest()[:16]}.so"


def find_or_build(folder: Path | None = None) -> Path:
    """The matching library: a prebuilt one, else the one in `folder` (the cache), built if need be."""
    torch = find_torch()
    name = library_name(torch)
    library = (folder or cache_folder()) / name
    for candidate in (PREBUILT / name, library):
        if is_whole(candidate):
            return candidate
    compiler = find_compiler()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        print(f"vgpu: building the bridge for torch {torch.version}, once, in {library.parent} ...", file=sys.stderr)
        with FileLock(library.with_suffix(".lock")):  # released by the system if its holder dies
            if not is_whole(library):
                _build(compiler, torch, library)
    except OSError as error:
        raise BridgeError(
            f"vgpu cannot build its bridge in {library.parent}: {error}. Set VGPU_CACHE_DIR to a writable folder."
        ) from error
    return library


def is_whole(library: Path) -> bool:
    """A library ends with its own checksum, since loading a truncated one kills the process."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise BridgeError(
        f"vgpu needs a C++ compiler to build its bridge to torch, once, and {missing}. "
        "Install one (on Debian or Ubuntu: apt-get install g++), or set CXX to its path."
    )


def _build(compiler: list[str], torch: Torch, library: Path) -> None:
    started = time.monotonic()
    for leftover in library.parent.glob(f"{library.stem}.build-*"):  # from a build that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{library.stem}.build-", dir=library.parent) as name:
        work = Path(name)
        includes = [f"-I{folder}" for folder in (_SOURCES, _VRAM_HEADER.parent, torch.folder / "include")]

        def compile_unit(number: int) -> Path:
            unit = work / f"unit{number}.cpp"
            unit.write_text("".join(f'#include "{source}.cpp"\n' for source in _UNITS[number]))
            _run([*compiler, *_COMPILE_FLAGS, *includes, "-c", unit, "-o", unit.with_suffix(".o")])
            return unit.with_suffix(".o")

        with ThreadPoolExecutor() as threads:
            objects = list(threads.map(compile_unit, range(len(_UNITS))))
        linked = work / "bridge.so"
        _run([*compiler, "-shared", *objects, "-o", linked, f"-L{torch.folder / 'lib'}", "-ltorch_cpu", "-lc10"])
        content = linked.read_bytes()
        linked.write_bytes(content + hashlib.sha256(content).digest())
        linked.replace(library)
    print(f"vgpu: built in {time.monotonic() - started:.0f} s", file=sys.stderr)


def _run(command: list[str | Path]) -> None:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode:
        output = "\n".join((result.stdout + result.stderr).splitlines()[:60])
        raise BridgeError(
            f"vgpu could not build its bridge: {command[0]} exited with status {result.returncode}. It needs a C++20 "
            f"compiler such as g++ 12 (CXX chooses one) and about 3 GB of memory. The compiler said:\n{output}"
        )
