"""`torch.cuda._compile_kernel`, which on a card compiles one kernel with NVRTC and launches it through the driver."""

import ctypes
import hashlib
import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from vgpu._backend import tracing
from vgpu._cuda import cards
from vgpu._cuda.extensions import toolkit
from vgpu._cuda.extensions.compiler import nvcc, refusals
from vgpu._cuda.extensions.runtime import api, launching, native, properties
from vgpu._unsupported import Unsupported
from vgpu.bridge._build import cache_folder


def _value_of(argument: object) -> Any:
    """As torch passes it, whatever the parameter's type."""
    if isinstance(argument, torch.Tensor):
        if not argument.is_cuda and not (argument.is_cpu and argument.is_pinned()):
            raise ValueError("All tensor arguments must be CUDA tensors or pinned CPU tensors")
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int | float):
        return ctypes.c_int(argument) if isinstance(argument, int) else ctypes.c_double(argument)
    raise TypeError(f"Unsupported argument type: {type(argument)}")


class CompiledKernel:
    """In place of torch's `_CudaKernel`."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._kernel = native.runtime().vgpu_kernel_at(ctypes.c_void_p.in_dll(library, "vgpu_entry"))[0]
        self._max_shared_mem_bytes = 0

    def _pack(self, values: list[Any]) -> bytes:
        parameters, packed = self._kernel.named_parameters(), bytearray(self._kernel.argument_bytes)
        if len(values) < len(parameters):
            raise TypeError(
                f"{self._kernel.name.decode()} takes {len(parameters)} arguments, and was given {len(values)}"
            )
        for (name, parameter), value in zip(parameters, values, strict=False):
            given = bytes(value)
            if len(given) < parameter.nbytes or (isinstance(value, ctypes.c_double) and parameter.nbytes != len(given)):
                kind = "float as a double" if isinstance(value, ctypes.c_double) else "int in 4 bytes"
                text = f"`{name}` has {parameter.nbytes} bytes and gets a wrong value: torch passes a Python {kind}"
                warnings.warn(text, RuntimeWarning, stacklevel=3)
            size = parameter.nbytes
            packed[parameter.offset : parameter.offset + size] = given[:size].ljust(size, b"\0")
        return bytes(packed)

    @tracing.hide
    def __call__(
        self,
        grid: tuple[int, int, int] = (1, 1, 1),
        block: tuple[int, int, int] = (1, 1, 1),
        args: list[Any] | None = None,
        shared_mem: int = 0,
        stream: Any = None,
    ) -> None:
        arguments = self._pack([_value_of(argument) for argument in args or ()])
        if shared_mem >= properties.DEFAULT_SHARED and shared_mem > self._max_shared_mem_bytes:
            allowed = self._max_shared_mem_bytes
            raise RuntimeError(
                f"Kernel requires {shared_mem} bytes of shared memory (>= 48KB), but "
                f"{f'only {allowed} bytes configured' if allowed else 'not configured'}. "
                "Call kernel.set_shared_memory_config(shared_mem) after compilation and before launching the kernel."
            )
        sizes = ((size[0], size[1], size[2]) for size in (grid, block))
        launching.check_limits(call := launching.Call(self._kernel, arguments, next(sizes), next(sizes), shared_mem))
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            launching.submit(call, (stream or torch.cuda.current_stream()).cuda_stream)

    def set_shared_memory_config(self, shared_mem_bytes: int) -> None:
        if shared_mem_bytes > (most := cards.profile.shared_memory_per_block):
            raise RuntimeError(
                f"Requested shared memory ({shared_mem_bytes} bytes) exceeds device limit ({most} bytes). "
                "Consider reducing block size or shared memory usage."
            )
        if shared_mem_bytes >= properties.DEFAULT_SHARED:
            self._kernel.max_dynamic_shared = shared_mem_bytes
        self._max_shared_mem_bytes = shared_mem_bytes


def compile_kernel(
    kernel_source: str,
    kernel_name: str,
    compute_capability: str | None = None,
    cuda_include_dirs: list[str] | None = None,
    nvcc_options: list[str] | None = None,
) -> CompiledKernel:
    """The source and the library stay in the cache, since an error's line is read from them."""
    api.connect()
    includes = [*cpp_extension.include_paths("cuda"), *(cuda_include_dirs or ())]
    options = [*cpp_extension.COMMON_NVCC_FLAGS, *(f"-I{each}" for each in includes), *(nvcc_options or ())]
    command = nvcc.parse([*options, *[f"-arch=sm_{compute_capability}"] * bool(compute_capability)])
    # NVRTC has no <stdint.h>, so its kernels define such types themselves. Here they are defined already.
    kernel_source = re.sub(r"typedef [\w ]+ (u?int(8|16|32|64)_t|size_t) *;", "", kernel_source)
    text = f'{kernel_source}\nextern "C" {{ const void* vgpu_entry = (const void*)&{kernel_name}; }}\n'
    folder = cache_folder() / "kernels" / hashlib.sha256(text.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        Path(work, "kernel.cu").write_text(text, encoding="utf-8")
        command.source, command.output = str(Path(work, "kernel.cu").replace(folder / "kernel.cu")), f"{work}/kernel.o"
        try:
            nvcc.compile_object(command)
        except nvcc.BuildError as error:
            refusal = refusals.explain(str(error))
            raise (Unsupported(refusal) if refusal else RuntimeError(f"Kernel compilation failed:\n{error}")) from None
        linked = Path(work, "kernel.so")
        toolkit.run_compiler("-shared", command.output, toolkit.folder() / toolkit.runtime_name(), "-o", linked)
        # The same content under the same name, so a library that is loaded already keeps its lines.
        library = folder / f"{hashlib.sha256(linked.read_bytes()).hexdigest()[:16]}.so"
        os.replace(linked, library)
    return CompiledKernel(ctypes.CDLL(str(library)))
