"""Finds the bridge that matches the installed torch, or builds it. Never imports torch."""

import functools
import hashlib
import importlib.util
import os
import platform
import re
import sys
from pathlib import Path

from vgpu.bridge._sources import COMPILE_FLAGS, SOURCES, VRAM_HEADER, BridgeError, Torch, extra_flags, is_whole

SUPPORTED_TORCH = ("2.11", "2.12", "2.13", "2.14")
PREBUILT = Path(__file__).parent / "prebuilt"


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
            f"vgpu supports torch {SUPPORTED_TORCH[0]} to {SUPPORTED_TORCH[-1]}, not torch {version}. {_torch_advice()}"
        )
    return Torch(folder, version, build)


def _torch_advice() -> str:
    return f"Run: pip install 'torch=={SUPPORTED_TORCH[-1]}.*'"


def cache_folder() -> Path:
    if chosen := os.environ.get("VGPU_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "vgpu"


def library_name(torch: Torch) -> str:
    digest = hashlib.sha256(repr((torch.build, platform.libc_ver()[0], COMPILE_FLAGS, extra_flags())).encode())
    for source in [*sorted(SOURCES.rglob("*.*")), VRAM_HEADER]:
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
    from vgpu.bridge import _compiler  # slow to import, and seldom needed

    return _compiler.build_once(torch, library)
