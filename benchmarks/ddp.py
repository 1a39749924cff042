"""A DDP step on two ranks of one thread each. The worker is rank 0, and starts rank 1, which follows its steps."""

import atexit
import os
import subprocess
import sys
import tempfile

import vgpu
from benchmarks.worker import Work


def _rank(rank, backend, model_name, folder):
    if backend == "nccl":
        vgpu.as_cuda(gpus=2)
    import torch
    import torch.distributed as dist

    from benchmarks.models import gpt2

    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=2)
    if model_name == "gpt2":
        model, tokens = gpt2(device, layers=4, width=256), torch.randint(50_000, (2, 128), device=device)
    else:
        width = 1024 if model_name == "mlp" else 64
        model = torch.nn.Sequential(*(m for _ in range(4) for m in (torch.nn.Linear(width, width), torch.nn.ReLU())))
        model, rows = model.to(device), torch.randn(64, width, device=device)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        (model(tokens, labels=tokens).loss if model_name == "gpt2" else model(rows).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def training(backend, model_name):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    folder = tempfile.TemporaryDirectory()
    command = [sys.executable, "-m", __name__, backend, model_name, folder.name]
    follower = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(lambda: (follower.communicate(), folder.cleanup()))
    own_step = _rank(0, backend, model_name, folder.name)

    def step():
        print(file=follower.stdin, flush=True)
        own_step()
        follower.stdout.readline()

    return Work(step)


if __name__ == "__main__":
    follow = _rank(1, *sys.argv[1:])
    for _ in sys.stdin:
        follow()
        print(flush=True)
