"""TORCH_DISTRIBUTED_DEBUG=DETAIL for NCCL groups: the ranks compare each collective before it starts.

Torch does this in a C++ wrapper around the backend, which would see only the gloo half of ours.
"""

import zlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroupGloo, Store

from vgpu._cuda.distributed.transport import Gloo, all_gather_bytes, hang_up, unused_part
from vgpu._cuda.ops.dtypes import name_of

_FINGERPRINT_BYTES = 1024


def _operands(name: str, first: Any, second: Any) -> Sequence[torch.Tensor]:
    """Those of an op's first two arguments that must be alike on every rank."""

    def have_one_size(lists: Sequence[Sequence[torch.Tensor]]) -> bool:
        return len({tensor.shape for tensors in lists for tensor in tensors}) == 1

    match name:
        case "broadcast_" | "allreduce_" | "reduce_" | "scatter_":
            return list(first)
        case "gather_":
            return list(second)
        case "_allgather_base_" | "gather_into_tensor_":
            return [second]
        case "_reduce_scatter_base_":
            return [second, first]
        case "allgather_" if have_one_size(first):
            return list(second)
        case "reduce_scatter_" if have_one_size(second):
            return list(first)
    return []


def _describe(operands: Sequence[torch.Tensor]) -> str:
    if not operands:
        return ""
    shapes = ", ".join(str(list(tensor.shape)) for tensor in operands)
    dtypes = " ".join(name_of(tensor.dtype) for tensor in operands)
    devices = " ".join(tensor.device.type for tensor in operands)
    return f", TensorShape={shapes}, TensorDtypes={dtypes}, TensorDeviceTypes={devices}"


class Comparer:
    """It has connections of its own, since the group's may be busy with earlier calls."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self._gloo = ProcessGroupGloo(unused_part(store, rank, size), rank, size, timeout)
        self._count = 0

    def compare(self, name: str, kind: str, arguments: Sequence[Any], timeout: timedelta) -> None:
        described = _describe(_operands(name, *arguments[:2]))
        own = f"CollectiveFingerPrint(SequenceNumber={self._count}, OpType={kind}{described})"
        sent = own.encode()[:_FINGERPRINT_BYTES].ljust(_FINGERPRINT_BYTES)
        try:
            with torch._C._DisableTorchDispatch():
                Gloo.monitored_barrier(self._gloo, timeout, True)  # names the ranks that never came
            fingerprints = all_gather_bytes(self._gloo, sent)
        except RuntimeError as error:
            self.hang_up()
            raise RuntimeError(
                f"ProcessGroupWrapper: Monitored Barrier encountered error running collective: {own}. Error: \n{error}"
            ) from None
        for rank, theirs in enumerate(fingerprints):
            if theirs != sent:
                raise RuntimeError(
                    f"Detected mismatch between collectives on ranks. Rank {self._gloo.rank()} is running collective: "
                    f"{own}, but Rank {rank} is running collective: {theirs.decode().rstrip()}."
                )
        self._count += 1

    def hang_up(self) -> None:
        hang_up(self._gloo)


def hash_tensors(tensors: Sequence[torch.Tensor]) -> int:
    """Torch logs it for each object that a rank sends or receives."""
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data, checksum)
    return checksum
