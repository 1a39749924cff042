"""One DDP step, started in any of the usual ways. Each rank prints a line if its gradient is the whole batch's."""

import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.helpers import MiB
from vgpu import VGPUDevice

BATCH = torch.arange(12.0).view(4, 3)


def step(wrap, device):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    (expected,) = torch.autograd.grad(model(BATCH).square().mean(), model.weight)
    wrapped = wrap(model)
    wrapped(BATCH.chunk(2)[dist.get_rank()].to(device)).square().mean().backward()
    torch.testing.assert_close(model.weight.grad.cpu(), expected)
    sys.stdout.write(f"rank {dist.get_rank()}: {dist.get_backend()} on {model.weight.device} in {budget()} MiB\n")
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(torch.ones(1 + dist.get_rank(), device=device))
    dist.destroy_process_group()


def budget():
    return VGPUDevice().vram.ram // MiB


def by_hand(card, **options):
    torch.cuda.set_device(card)
    dist.init_process_group("nccl", **options)
    step(lambda model: nn.parallel.DistributedDataParallel(model.cuda()), "cuda")


def spawned(rank, folder):
    assert budget() == 32  # before there is any group
    by_hand(rank, init_method=f"file://{folder}/first", rank=rank, world_size=2)
    # A message that was sent arrives, although its sender ends at once and without destroying its group.
    store, message = dist.FileStore(f"{folder}/second", 2), torch.tensor([7 - rank], device="cuda")
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
    for is_buffered in (False, True):
        if rank == 0:
            dist.send(message + is_buffered, 1)
        else:
            if is_buffered:
                store.wait(["rank 0 is ending"])
                time.sleep(0.5)
            dist.recv(message, 0)
            assert message.item() == 7 + is_buffered
    store.set(f"rank {rank} is ending", "")


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(spawned, (sys.argv[2],), nprocs=2)
    elif sys.argv[1] == "accelerate":
        from accelerate import Accelerator

        accelerator = Accelerator()
        step(accelerator.prepare, accelerator.device)
    else:
        by_hand(int(os.environ["LOCAL_RANK"]))
