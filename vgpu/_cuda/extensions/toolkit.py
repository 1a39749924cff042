"""What stands in for the CUDA toolkit: the headers in cuda_home/, and a folder in the cache with the rest."""

import functools
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from vgpu import _machine
from vgpu.bridge._build import cache_folder, find_torch
from vgpu.bridge._compiler import find_compiler
from vgpu.bridge._sources import BridgeError

_HERE = Path(__file__).parent
_INCLUDE = _HERE / "cuda_home" / "include"

# By the header that has their content. Those with none need only exist.
_ALIASES = {
    "cuda_runtime.h": """
        builtin_types.h cuda.h cuda_device_runtime_api.h cuda_pipeline.h cuda_pipeline_primitives.h cuda_profiler_api.h
        cuda_runtime_api.h device_atomic_functions.h device_functions.h device_launch_parameters.h driver_functions.h
        driver_types.h host_defines.h math_functions.h vector_functions.h vector_types.h
    """,
    "cooperative_groups.h": " ".join(f"cooperative_groups/{name}.h" for name in ("memcpy_async", "reduce", "scan")),
    "vgpu/cub_block.h": """
        cub/block/block_load.cuh cub/block/block_reduce.cuh cub/block/block_scan.cuh cub/block/block_store.cuh
        cub/config.cuh cub/thread/thread_operators.cuh cub/util_type.cuh cub/version.cuh cub/warp/warp_reduce.cuh
        cub/warp/warp_scan.cuh
    """,
    "vgpu/cub_device.h": """
        cub/cub.cuh cub/device/device_radix_sort.cuh cub/device/device_reduce.cuh cub/device/device_scan.cuh
    """,
    "vgpu/library_types.h": """
        cublas.h cublasLt.h cublas_v2.h curand.h curand_kernel.h cusolverDn.h cusolver_common.h cusparse.h mma.h
        cudnn.h cufft.h thrust/copy.h thrust/device_ptr.h thrust/device_vector.h thrust/execution_policy.h
        thrust/functional.h thrust/host_vector.h thrust/reduce.h thrust/scan.h thrust/sequence.h thrust/sort.h
    """,
    "vgpu/thrust_types.h": "thrust/complex.h thrust/pair.h thrust/tuple.h",
    "vgpu/torch_allocator.h": "c10/cuda/CUDACachingAllocator.h",
    # Torch's CPU build lacks the next three.
    "ATen/cuda/Atomic.cuh": "THC/THCAtomics.cuh",
    "ATen/cuda/DeviceUtils.cuh": "THC/THCDeviceUtils.cuh",
    "stddef.h": "c10/cuda/impl/cuda_cmake_macros.h",
}
_LIBRARIES = "c10_cuda torch_cuda cudart cudart_static cudadevrt cuda cublas cublasLt curand cusparse".split()


def _digest(*files: Path, salt: str = "") -> str:
    return hashlib.sha256(b"".join([salt.encode(), *map(Path.read_bytes, files)])).hexdigest()[:12]


def runtime_name() -> str:
    """What a build needs in order to load. Only vgpu loads a library of this name, so it is the error elsewhere."""
    return f"built-under-vgpu-and-runs-only-there-{_digest(_INCLUDE / 'vgpu' / 'abi.h')}.so"


@functools.cache
def version() -> str:
    sources = (path for path in _HERE.rglob("*.*") if path.suffix in (".py", ".h", ".inc", ".cpp"))
    return _digest(*sorted(sources), salt=find_torch().build)


def cuda_version() -> tuple[int, int]:
    """Torch's own, or on its CPU build the one that `torch.version.cuda` gives under vgpu."""
    found = re.search(r"^cuda\b.*['\"](\d+)\.(\d+)", find_torch().build, re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else (13, 0)


def is_checked() -> bool:
    return _machine.inherited().kernel_check


def build_name() -> str:
    """For the folder that keeps our objects apart from a real build's, and from those of other modes and versions."""
    return f"vgpu-{'checked' if is_checked() else 'fast'}-{version()}"


def folder() -> Path:
    """It has the runtime under the names of the libraries that it replaces, and include/."""
    made = cache_folder() / f"toolkit-{version()}"
    try:
        if not made.exists():
            made.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(made.with_suffix(".lock")):
                if not made.exists():
                    _make(made)
    except OSError as error:
        raise BridgeError(
            f"vgpu cannot build in {made.parent}: {error}. Set VGPU_CACHE_DIR to a writable folder."
        ) from error
    return made


def include_folders(made: Path | None = None) -> list[str]:
    """They go before torch's own."""
    return [str(_INCLUDE), str((made or folder()) / "include")]


def _write_headers(include: Path) -> None:
    texts = {alias: f"#include <{target}>\n" for target, aliases in _ALIASES.items() for alias in aliases.split()}
    major, minor = cuda_version()
    texts["vgpu_version.h"] = f"#define VGPU_CUDA_VERSION {major * 1000 + minor * 10}\n"
    for name, text in texts.items():
        (include / name).parent.mkdir(parents=True, exist_ok=True)
        (include / name).write_text(text)


def run_compiler(*arguments: object) -> None:
    result = subprocess.run([*find_compiler(), *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BridgeError(f"vgpu could not build its runtime for CUDA extensions:\n{result.stderr[:6000]}")


def _make(made: Path) -> None:
    print(f"vgpu: building the runtime for CUDA extensions, once, in {made.parent} ...", file=sys.stderr)
    torch = find_torch().folder
    work = Path(tempfile.mkdtemp(prefix=f"{made.name}.build-", dir=made.parent))
    try:
        _write_headers(work / "include")
        flags = ["-std=c++20", "-fPIC", *(f"-I{each}" for each in include_folders(work)), f"-isystem{torch}/include"]
        units = {"runtime": ["-O2", "-fvisibility=hidden", "-fno-strict-aliasing"], "torch_cuda": []}
        objects = [work / f"{unit}.o" for unit in units]
        commands = [
            [*flags, *own, "-c", _HERE / "csrc" / f"{unit}.cpp", "-o", work / f"{unit}.o"]
            for unit, own in units.items()
        ]
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda command: run_compiler(*command), commands))
        linking = ["-shared", "-pthread", "-Wl,-Bsymbolic", f"-Wl,-soname,{runtime_name()}", f"-L{torch}/lib"]
        run_compiler(*linking, *objects, "-o", work / runtime_name(), "-ltorch_cpu", "-lc10")
        for name in _LIBRARIES:
            (work / f"lib{name}.so").write_text(f"INPUT({runtime_name()})\n")
        for each in objects:
            each.unlink()
        work.chmod(0o755)
        work.rename(made)
    finally:
        shutil.rmtree(work, ignore_errors=True)
