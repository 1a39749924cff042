"""The names in `torch._C` on which `torch.cuda` is built. Torch's own Python code runs on them unchanged."""

import torch
import torch.version

from vgpu._cuda import native_code
from vgpu._cuda.runtime import (
    blas,
    devices,
    jiterator,
    libraries,
    memory,
    nccl,
    pinned,
    streams,
    transfers,
    unsupported,
)


def install() -> None:
    native_code.note_built_in_kernels()
    parts = (blas, devices, libraries, memory, nccl, pinned, streams, transfers)
    names = {name: value for part in parts for name, value in part.NAMES.items()}
    names["_cuda_jiterator_compile_and_launch_kernel"] = jiterator.launch
    vars(torch._C).update({**unsupported.names(), **names})
    torch.version.cuda = torch.version.cuda or "13.0"
