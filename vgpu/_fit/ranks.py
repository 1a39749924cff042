"""Runs one rank of a distributed job alone, on torch's fake process group. It answers as if all ranks were alike."""

import importlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store
from torch.distributed import distributed_c10d as c10d

from vgpu import _patching
from vgpu._fit.job import Job

made: list[int] = []  # the size of each group


def _meet_nobody(url: str, rank: int = -1, world_size: int = -1, **_: object) -> Iterator[tuple[Store, int, int]]:
    own = rank if rank >= 0 else int(os.environ["RANK"])
    yield HashStore(), own, world_size if world_size > 0 else int(os.environ["WORLD_SIZE"])


def install(job: Job) -> None:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers the backend

    def make_fake_group(make_group: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(make_group).bind(*args, **kwargs)
        asked = call.arguments["backend"]
        call.arguments.update(backend=dist.Backend.FAKE, backend_options=None, device_id=None)
        made.append(call.arguments["group_size"])
        if made[-1] == job.ranks:
            job.joined_group.touch()
        group, store = make_group(*call.args, **call.kwargs)
        if group in c10d._world.pg_map:  # libraries choose devices by the backend's name
            c10d._world.pg_map[group] = (dist.Backend.NCCL if asked == dist.Backend.UNDEFINED else asked, store)
        return group, store

    why = "fit runs one rank alone, on torch's fake process group"
    _patching.replace(c10d, "rendezvous", _meet_nobody, why)
    _patching.wrap(c10d, "_new_process_group_helper", make_fake_group, why)
