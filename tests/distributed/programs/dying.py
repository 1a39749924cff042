"""Rank 2 is killed. Rank 1 is waiting for it, and rank 0 only for rank 1, which stays alive."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")  # with a timeout of ten minutes
other = dist.new_group([0, 1])
tensor = torch.ones(3, device="cuda")
dist.all_reduce(tensor)
dist.barrier(dist.new_group(backend="gloo"))
if rank == 2:
    os.kill(os.getpid(), signal.SIGKILL)
with pytest.raises(dist.DistBackendError, match="a rank exited"):
    dist.irecv(tensor, rank + 1).wait()
with pytest.raises(dist.DistBackendError, match="a rank exited"):
    dist.all_reduce(tensor)
dist.barrier(other)
if rank == 0:
    dist.irecv(tensor, 1, group=other)  # never matched, and must not keep the process alive
    raise SystemExit(7)
with pytest.raises(dist.DistBackendError, match="a rank exited"):
    dist.all_reduce(tensor, group=other)
