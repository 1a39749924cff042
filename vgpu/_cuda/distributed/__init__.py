"""torch.distributed on the cards. "nccl" is NCCL's rules and ordering over gloo's transport."""

import sys
from types import ModuleType

import torch

from vgpu import _patching
from vgpu._cuda import unsupported
from vgpu._cuda.distributed import backend, budget, dispatch, groups, shutdown
from vgpu.bridge._library import library


def _refuse_symmetric_memory(module: ModuleType) -> None:
    refuse = unsupported.refusal("symmetric memory (it maps one card's memory into the other ranks)")
    why = "ranks cannot map each other's memory"
    for name in ("empty", "rendezvous"):
        _patching.replace(module, name, refuse, why)
    for name in ("empty_strided_p2p", "rendezvous"):
        _patching.replace(_patching.original(module, "_SymmetricMemory"), name, staticmethod(refuse), why)


def install() -> None:
    """Call it before the routes are registered, while the c10d ops still have torch's own kernels."""
    library().vgpu_register_collectives()
    c10d = torch.distributed.distributed_c10d
    why = "the nccl backend is ours"
    _patching.replace(c10d, "_NCCL_AVAILABLE", True, why)
    for module in (c10d, sys.modules["torch.distributed.constants"]):
        _patching.replace(module, "default_pg_nccl_timeout", backend.TIMEOUT, why)
    variants = ["ProcessGroupNCCL2", "ProcessGroupNCCLLazy"] if hasattr(c10d, "_create_nccl2_process_group") else []
    for module in (torch._C._distributed_c10d, c10d, torch.distributed):
        for name in ("ProcessGroupNCCL", *variants):
            _patching.add(module, name, backend.ProcessGroupNCCL, why)
    groups.install()
    dispatch.install()
    budget.install()
    shutdown.install()
    _patching.on_import("torch.distributed._symmetric_memory", _refuse_symmetric_memory)
