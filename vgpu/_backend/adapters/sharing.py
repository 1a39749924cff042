"""Refuses to share device memory between processes.

Torch assumes that any accelerator can. Left alone, `share_memory_` would do nothing, and a child's updates
would be lost without a word.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage

from vgpu._backend import pools


def _refuse(device: torch.device | str) -> None:
    if torch.device(device).type == pools.NAME:
        raise NotImplementedError(
            f"a tensor on {device} cannot be shared with another process: send tensor.cpu() instead, and keep the "
            "data of a DataLoader with workers on the CPU"
        )


def install() -> None:
    storage: Any = torch.UntypedStorage
    share, new_shared = storage.share_memory_, storage._new_shared

    def share_memory_(self: torch.UntypedStorage) -> Any:
        _refuse(self.device)
        return share(self)

    def _new_shared(size: int, *, device: torch.device | str = "cpu") -> Any:
        _refuse(device)
        return new_shared(size, device=device)

    def reduce(self: torch.UntypedStorage) -> Any:
        _refuse(self.device)
        return reduce_storage(self)

    storage.share_memory_, storage._new_shared = share_memory_, staticmethod(_new_shared)
    ForkingPickler.register(storage, reduce)
