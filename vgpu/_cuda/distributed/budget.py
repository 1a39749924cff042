"""Divides the machine's RAM budget among the ranks on it.

A launcher says how many there are before they load anything. Ranks that were started by hand count each other when
they form an NCCL group.
"""

import functools
import inspect
import os
import sys
from typing import Any

import torch

from vgpu._cuda import cards

_SPAWNED = "VGPU_SPAWNED_RANKS"
_COUNTS = (_SPAWNED, "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")

_ranks = 1


def share_among(ranks: int) -> None:
    global _ranks
    if ranks > _ranks:
        _ranks = ranks
        cards.vram._share_budget(ranks)


def _follow_environment() -> None:
    for name in _COUNTS:
        if os.environ.get(name, "").isdecimal():
            share_among(int(os.environ[name]))


def install() -> None:
    spawn = sys.modules["torch.multiprocessing.spawn"]
    start = spawn.start_processes

    @functools.wraps(start)
    def start_processes(*args: Any, **kwargs: Any) -> Any:
        before = os.environ.get(_SPAWNED)
        os.environ[_SPAWNED] = str(_ranks * inspect.signature(start).bind(*args, **kwargs).arguments.get("nprocs", 1))
        try:
            return start(*args, **kwargs)
        finally:
            os.environ.pop(_SPAWNED, None)
            os.environ.update({} if before is None else {_SPAWNED: before})

    for module in (spawn, torch.multiprocessing):
        vars(module)["start_processes"] = start_processes
    os.register_at_fork(after_in_child=_follow_environment)
    _follow_environment()
