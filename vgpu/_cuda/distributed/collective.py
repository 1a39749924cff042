"""One call on an NCCL group: its checks on operands, and gloo's transfers of their bytes."""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d
from torch._prims_common import is_non_overlapping_and_dense_or_false, suggest_memory_format

from vgpu._cuda.distributed.backend import ProcessGroupNCCL
from vgpu._cuda.distributed.queues import PendingWork, WorkQueue
from vgpu._cuda.distributed.reductions import Reduction
from vgpu._cuda.distributed.transport import COLLECTIVES_TAG, Gloo, on_gloo
from vgpu._cuda.ops.dtypes import FLOAT8, HALVES

_SMALL = 1 << 20  # bytes of all ranks together, up to which one round of messages beats gloo's ring
# Complex numbers go as pairs of reals.
_DTYPES = {
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64, *HALVES),
    *(*FLOAT8, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.complex32, torch.complex64, torch.complex128),
}


def _scalar_type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").capitalize().replace("Uint", "UInt")


def as_bytes(alias: torch.Tensor) -> torch.Tensor:
    """A dense tensor's memory, in its own order. That is all that NCCL sees."""
    return alias.as_strided((alias.numel(),), (1,)).view(torch.uint8)


@functools.lru_cache
def _options(kind: type, milliseconds: int, root: int | None = None, reduction: Reduction | None = None) -> Any:
    options = kind()
    options.timeout = timedelta(milliseconds=milliseconds)
    if root is not None:
        options.rootRank = root
    if reduction is not None:
        options.reduceOp = reduction.gloo_op
    return options


class Collective:
    def __init__(self, pending: PendingWork, backend: ProcessGroupNCCL, milliseconds: int) -> None:
        self.pending, self.backend = pending, backend
        self.rank, self.size = backend.rank(), backend.size()
        self.work_queue: WorkQueue | None = backend.collectives  # None if the call waits for no rank
        self.device: torch.device | None = None
        self._milliseconds = milliseconds  # -1 stands for the group's

    def entry(self, tensor: torch.Tensor, *, writable: bool = False) -> torch.Tensor:
        """The alias of a tensor that torch would copy to or from NCCL's buffer, so that it may have any strides."""
        if not tensor.is_cuda or tensor.layout != torch.strided:
            raise ValueError("Tensors must be CUDA and dense")
        if tensor.dtype not in _DTYPES:
            name = "Short" if tensor.dtype == torch.int16 else _scalar_type_name(tensor.dtype)
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {name}")
        self.device = self.device or tensor.device
        if tensor.device != self.device:
            raise ValueError(f"Tensors must be on the same device, but got {self.device} and {tensor.device}")
        return self.pending.lend(tensor, writable=writable)

    def buffer(self, tensor: torch.Tensor, *, writable: bool = False) -> torch.Tensor:
        """The bytes of a tensor that NCCL itself would use."""
        alias = self.entry(tensor, writable=writable)
        if not alias.is_contiguous() and not alias.is_contiguous(memory_format=suggest_memory_format(alias)):
            raise ValueError("Tensors must be contiguous")
        return as_bytes(alias)

    def message(self, tensor: torch.Tensor, *, writable: bool) -> torch.Tensor:
        alias = self.entry(tensor, writable=writable)
        if not alias.is_contiguous() and not is_non_overlapping_and_dense_or_false(alias):
            raise ValueError("Tensors for P2P must be non-overlapping and dense")
        return as_bytes(alias)

    def check_rank(self, rank: int) -> None:
        if not 0 <= rank < self.size:
            raise ValueError(f"invalid rank {rank} for a process group of size {self.size}")

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        if data.numel():
            on_gloo(Gloo.broadcast, self.backend, [data], _options(c10d.BroadcastOptions, self._milliseconds, root))

    def all_gather(self, parts: Sequence[torch.Tensor], own: torch.Tensor) -> None:
        """Gloo's own takes parts of one size only, and gathers them in a copy."""
        if parts[self.rank].data_ptr() != own.data_ptr():
            parts[self.rank].copy_(own)
        peers = [peer for peer in range(self.size) if peer != self.rank]
        works = [Gloo.recv(self.backend, [parts[peer]], peer, COLLECTIVES_TAG) for peer in peers if parts[peer].numel()]
        works += [Gloo.send(self.backend, [own], peer, COLLECTIVES_TAG) for peer in peers if own.numel()]
        timeout = self.backend.timeout_of(self._milliseconds)
        for work in works:
            work.wait(timeout)

    def all_reduce(self, data: torch.Tensor, reduction: Reduction) -> None:
        if not data.numel():
            return
        values = reduction.contribution(data, may_overwrite=True)
        if values.nbytes * self.size <= _SMALL:
            parts = [values if rank == self.rank else torch.empty_like(values) for rank in range(self.size)]
            self.all_gather(parts, values)
            values = reduction.combine(parts)
        else:
            options = _options(c10d.AllreduceOptions, self._milliseconds, None, reduction)
            on_gloo(Gloo.allreduce, self.backend, [values], options)
        reduction.deliver(values, data)

    def reduce(self, target: torch.Tensor, source: torch.Tensor, root: int, reduction: Reduction) -> None:
        if source.numel():
            values = reduction.contribution(source, may_overwrite=False)  # gloo overwrites it on every rank
            options = _options(c10d.ReduceOptions, self._milliseconds, root, reduction)
            on_gloo(Gloo.reduce, self.backend, [values], options)
            if root == self.rank:
                reduction.deliver(values, target)

    def gather(self, parts: Sequence[torch.Tensor], own: torch.Tensor, root: int) -> None:
        if own.numel():
            options = _options(c10d.GatherOptions, self._milliseconds, root)
            on_gloo(Gloo.gather, self.backend, [parts] if parts else [], [own], options)

    def scatter(self, own: torch.Tensor, parts: Sequence[torch.Tensor], root: int) -> None:
        if own.numel():
            options = _options(c10d.ScatterOptions, self._milliseconds, root)
            on_gloo(Gloo.scatter, self.backend, [own], [parts] if parts else [], options)

    def all_to_all(self, target: torch.Tensor, source: torch.Tensor, received: list[int], sent: list[int]) -> None:
        options = _options(c10d.AllToAllOptions, self._milliseconds)
        on_gloo(Gloo.alltoall_base, self.backend, target, source, received, sent, options)

    def barrier(self) -> None:
        on_gloo(Gloo.barrier, self.backend, _options(c10d.BarrierOptions, self._milliseconds))
