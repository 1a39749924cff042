"""The CUDA kernels of the c10d ops, which choose by the group's backend: NCCL, gloo, torch's fake, or another."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import FakeProcessGroup, ProcessGroup, ProcessGroupGloo, Work
from torch.utils._pytree import tree_leaves, tree_map_only

from vgpu._backend.overrides import overriding
from vgpu._backend.routes import schema_of
from vgpu._cuda import native_code
from vgpu._cuda.distributed import groups, nccl
from vgpu._cuda.distributed.backend import ProcessGroupNCCL
from vgpu._cuda.distributed.call import Call
from vgpu._cuda.distributed.lanes import Job, Lane

_KINDS = {
    "_allgather_base_": "_ALLGATHER_BASE",
    "_reduce_scatter_base_": "_REDUCE_SCATTER_BASE",
    "allgather_": "ALLGATHER",
    "allgather_coalesced_": "ALLGATHER_COALESCED",
    "allgather_into_tensor_coalesced_": "COALESCED",
    "allreduce_": "ALLREDUCE",
    "allreduce_coalesced_": "ALLREDUCE_COALESCED",
    "alltoall_": "ALLTOALL",
    "alltoall_base_": "ALLTOALL_BASE",
    "barrier": "BARRIER",
    "broadcast_": "BROADCAST",
    "gather_": "GATHER",
    "gather_into_tensor_": "GATHER",
    "recv_": "RECV",
    "recv_any_source_": "RECVANYSOURCE",
    "reduce_": "REDUCE",
    "reduce_scatter_": "REDUCE_SCATTER",
    "reduce_scatter_tensor_coalesced_": "COALESCED",
    "scatter_": "SCATTER",
    "send": "SEND",
}
_CUDA = torch.device("cuda")

_library: Any = torch._C._dispatch_library("IMPL", "c10d", "")

_Arguments = dict[str, Any]


@torch.inference_mode(False)  # or other threads could not write to the views that are made here
def _on_nccl(name: str, job: Job, backend: ProcessGroupNCCL, gloo: Any, arguments: _Arguments) -> None:
    backend.check_health()
    call = Call(job, backend, gloo, arguments.get("timeout", -1))
    step = getattr(nccl, name)(call, *(value for key, value in arguments.items() if key != "process_group"))
    if call.device is not None:
        backend.claim(call.device.index)

    def talk() -> Any:
        with backend.talking():
            return step()

    job.begin(talk)
    if backend.batch is not None:
        backend.batch.append(job.work)
    if arguments.get("async_op", True):
        call.lane.submit(job)
    else:
        call.lane.drain()
        job.run()
        job.work.wait()


@torch.inference_mode(False)
def _on_gloo(name: str, job: Job, original: Callable[..., Any], arguments: _Arguments) -> None:
    """It is started at once, since the same group's calls with CPU tensors are, and their order must hold."""
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def on_host(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda and tensor.is_sparse:
            copies.append((tensor, tensor.detach().cpu()))
            return copies[-1][1]
        return job.lend(tensor, writable=True) if tensor.is_cuda else tensor

    returned = original(*tree_map_only(torch.Tensor, on_host, list(arguments.values())))
    work = Work.unbox(returned[1] if isinstance(returned, tuple) else returned)

    def step() -> int | None:
        work.wait()
        for tensor, copy in copies:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(copy.to(tensor.device))
        return work._source_rank() if name.startswith("recv") else None

    job.begin(step)
    Lane().submit(job)


def _make_kernel(name: str, key: str) -> Callable[..., Any]:
    schema = schema_of(f"c10d::{name}")
    defaults: _Arguments = {argument.name: argument.default_value for argument in schema.arguments}
    returns_outputs = len(schema.returns) == 2
    torchs = torch.library.get_kernel(f"c10d::{name}", key)

    def kernel(keys: torch._C.DispatchKeySet, *values: Any) -> Any:
        arguments = defaults | dict(zip(defaults, values, strict=False))
        group = ProcessGroup.unbox(arguments["process_group"])
        with torch._C.DisableTorchFunction():
            gloo = group._get_backend(_CUDA)
            backend = groups.unwrapped(gloo)
            if not isinstance(backend, ProcessGroupGloo | FakeProcessGroup):  # the user's own
                return torchs.call_boxed(keys, *values)
            job = Job(_KINDS[name])
            job.results = tree_leaves(values[0])
            try:
                if isinstance(backend, ProcessGroupNCCL):
                    _on_nccl(name, job, backend, gloo, arguments)
                elif isinstance(backend, ProcessGroupGloo):
                    groups.gloo_in_use[group] = backend
                    _on_gloo(name, job, lambda *lent: torchs.call_boxed(keys, *lent), arguments)
                else:  # the fake backend's own futures have no value, which DDP needs
                    torchs.call_boxed(keys, *values)
                    job.begin(lambda: None)
                    job.run()
            except BaseException:
                job.unpin()
                if isinstance(backend, ProcessGroupNCCL):
                    backend.failure_is_known = backend.failure is not None
                raise
        return (values[0], job.boxed) if returns_outputs else job.boxed

    return kernel


def install() -> None:
    for op, prefix in sorted(native_code.built_in):
        if op.startswith("c10d::") and (name := op.removeprefix("c10d::")) in _KINDS:
            with overriding():
                _library.impl(name, f"{prefix}CUDA", _make_kernel(name, f"{prefix}CUDA"), True)
            native_code.built_in.remove((op, prefix))  # so that it gets no route
