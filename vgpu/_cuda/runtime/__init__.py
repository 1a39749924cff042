"""The names in `torch._C` on which `torch.cuda` is built. Torch's own Python code runs on them unchanged."""

import torch
import torch.version

from vgpu._cuda import unsupported
from vgpu._cuda.adapters import extensions
from vgpu._cuda.runtime import (
    blas,
    devices,
    host_allocator,
    jiterator,
    memory,
    nccl,
    nvidia_libraries,
    streams,
    transfers,
)


def install() -> None:
    extensions.note_built_in_kernels()
    parts = (blas, devices, nvidia_libraries, memory, nccl, host_allocator, streams, transfers)
    names = {name: value for part in parts for name, value in part.NAMES.items()}
    names["_cuda_jiterator_compile_and_launch_kernel"] = jiterator.launch
    vars(torch._C).update({**unsupported.names(), **names})
    torch.version.cuda = torch.version.cuda or "13.0"
