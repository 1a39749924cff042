"""Compiles the bridge, once, however many processes ask for it."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from vgpu.bridge._sources import COMPILE_FLAGS, SOURCES, UNITS, VRAM_HEADER, BridgeError, Torch, extra_flags, is_whole


def build_once(torch: Torch, library: Path) -> Path:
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
        includes = [f"-I{folder}" for folder in (SOURCES, SOURCES / "slim", VRAM_HEADER.parent)]
        includes.append(f"-isystem{torch.folder / 'include'}")  # so that warnings are about our code alone

        def compile_unit(number: int) -> Path:
            unit = work / f"unit{number}.cpp"
            unit.write_text("".join(f'#include "{source}.cpp"\n' for source in UNITS[number]))
            _run([*compiler, *COMPILE_FLAGS, *extra_flags(), *includes, "-c", unit, "-o", unit.with_suffix(".o")])
            return unit.with_suffix(".o")

        with ThreadPoolExecutor() as threads:
            objects = list(threads.map(compile_unit, range(len(UNITS))))
        linked = work / "bridge.so"
        libraries = [f"-L{torch.folder / 'lib'}", "-ltorch_cpu", "-lc10"]
        _run([*compiler, "-shared", *extra_flags(), *objects, "-o", linked, *libraries])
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
