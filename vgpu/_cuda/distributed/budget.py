"""Divides the machine's RAM budget among the ranks on it.

A launcher says how many there are before they load anything. Ranks that were started by hand count each other when
they form an NCCL group.
"""

import inspect
import os
import sys
from typing import Any

import torch

from vgpu import _patching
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


def _start_processes(original: Any, *args: Any, **kwargs: Any) -> Any:
    before = os.environ.get(_SPAWNED)
    os.environ[_SPAWNED] = str(_ranks * inspect.signature(original).bind(*args, **kwargs).arguments.get("nprocs", 1))
    try:
        return original(*args, **kwargs)
    finally:
        os.environ.pop(_SPAWNED, None)
        os.environ.update({} if before is None else {_SPAWNED: before})


def install() -> None:
    for module in (sys.modules["torch.multiprocessing.spawn"], torch.multiprocessing):
        _patching.wrap(module, "start_processes", _start_processes, "spawned ranks share the RAM budget")
    os.register_at_fork(after_in_child=_follow_environment)
    _follow_environment()
