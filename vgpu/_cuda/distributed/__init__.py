"""torch.distributed on the cards. "nccl" is NCCL's rules and ordering over gloo's transport."""

import sys
from types import ModuleType

import torch
from wrapt import register_post_import_hook

from vgpu._cuda import unsupported
from vgpu._cuda.distributed import backend, budget, dispatch, groups, shutdown
from vgpu.bridge._library import library


def _refuse_symmetric_memory(module: ModuleType) -> None:
    refuse = unsupported.refusal("symmetric memory (it maps one card's memory into the other ranks)")
    vars(module).update(empty=refuse, rendezvous=refuse)
    module._SymmetricMemory.empty_strided_p2p = module._SymmetricMemory.rendezvous = staticmethod(refuse)


def install() -> None:
    """Call it before the routes are registered, while the c10d ops still have torch's own kernels."""
    library().vgpu_register_collectives()
    c10d = torch.distributed.distributed_c10d
    vars(c10d).update(_NCCL_AVAILABLE=True, default_pg_nccl_timeout=backend.TIMEOUT)
    vars(sys.modules["torch.distributed.constants"]).update(default_pg_nccl_timeout=backend.TIMEOUT)
    variants = ["ProcessGroupNCCL2", "ProcessGroupNCCLLazy"] if hasattr(c10d, "_create_nccl2_process_group") else []
    for module in (torch._C._distributed_c10d, c10d, torch.distributed):
        vars(module).update(dict.fromkeys(["ProcessGroupNCCL", *variants], backend.ProcessGroupNCCL))
    groups.install()
    dispatch.install()
    budget.install()
    shutdown.install()
    register_post_import_hook(_refuse_symmetric_memory, "torch.distributed._symmetric_memory")
