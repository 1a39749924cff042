"""TORCH_NCCL_NAN_CHECK: a rank looks at what it is about to send."""

import os
from collections.abc import Sequence
from typing import Any

from torch.utils._pytree import tree_leaves

from vgpu._cuda import errors
from vgpu._cuda.distributed.queues import PendingWork

# Where each op has its inputs. Torch does not check the coalesced ones.
_POSITIONS = {
    **dict.fromkeys(("allreduce_", "reduce_", "broadcast_", "send"), 0),
    **dict.fromkeys(("allgather_", "_allgather_base_", "reduce_scatter_", "_reduce_scatter_base_"), 1),
    **dict.fromkeys(("gather_", "gather_into_tensor_", "scatter_", "alltoall_", "alltoall_base_"), 1),
}


def is_requested() -> bool:
    return os.environ.get("TORCH_NCCL_NAN_CHECK", "").lower() in ("1", "y", "yes", "t", "true")


def check(pending: PendingWork, name: str, arguments: Sequence[Any], rank: int) -> None:
    """`arguments` are the op's, without the group."""
    if name not in _POSITIONS or (name == "broadcast_" and arguments[1] != rank):
        return
    for tensor in tree_leaves(arguments[_POSITIONS[name]]):
        if tensor.is_floating_point() and pending.lend(tensor, writable=False).isnan().any():
            raise errors.cuda_error(errors.ASSERT, f"NCCL's NaN check: rank {rank} gave a NaN to {name.strip('_')}.")
