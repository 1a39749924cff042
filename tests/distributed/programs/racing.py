"""Gloo's threads take the GIL to free a call's tensors. These loops hang if one who waits for them holds it."""

import sys

import torch
import torch.distributed as dist


def start(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def ddp_outlives_its_group():
    for _ in range(100):
        start("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2).cuda())
        dist.all_reduce(tensor := torch.ones(1 << 19, device="cuda"))
        dist.destroy_process_group()
        del model
    return tensor


def gloo_takes_both_kinds_of_tensor():
    start("gloo")
    tensor = torch.ones(1, device="cuda")
    for _ in range(3000):
        for _ in range(4):
            dist.all_reduce(torch.ones(1), async_op=True)
        work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    dist.barrier()
    return tensor


print("ended with", globals()[sys.argv[1]]().mean().item())
