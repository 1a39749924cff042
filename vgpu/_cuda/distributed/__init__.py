"""torch.distributed on the cards. "nccl" is NCCL's rules and ordering over gloo's transport."""

import sys
from datetime import timedelta

import torch

from vgpu._cuda.distributed import budget
from vgpu.bridge._library import library

_TIMEOUT = timedelta(minutes=10)


def map_nccl_to(backend: type) -> None:
    """From now on "nccl" makes a `backend(store, rank, size, options)`, where options is a `backend.Options()`."""
    c10d = torch.distributed.distributed_c10d
    variants = ["ProcessGroupNCCL2", "ProcessGroupNCCLLazy"] if hasattr(c10d, "_create_nccl2_process_group") else []
    for module in (torch._C._distributed_c10d, c10d, torch.distributed):
        vars(module).update(dict.fromkeys(["ProcessGroupNCCL", *variants], backend))


def install() -> None:
    """Call it before the routes are registered, while the c10d ops still have torch's own kernels."""
    from vgpu._cuda.distributed import backend, groups, kernels

    library().vgpu_register_collectives()
    c10d = torch.distributed.distributed_c10d
    vars(c10d).update(_NCCL_AVAILABLE=True, default_pg_nccl_timeout=_TIMEOUT)
    vars(sys.modules["torch.distributed.constants"]).update(default_pg_nccl_timeout=_TIMEOUT)
    map_nccl_to(backend.ProcessGroupNCCL)
    groups.install()
    kernels.install()
    budget.install()
