"""The uses of gloo that need care."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import Backend, PrefixStore, Store, Work

from vgpu._cuda.distributed.queues import native

Gloo: Any = Backend  # its methods, which ProcessGroupNCCL overrides
# NCCL has no tags: it matches messages by their order. These keep apart the uses of gloo's connections.
MESSAGES_TAG, COLLECTIVES_TAG, _UNUSED_TAG = range(3)


def unused_part(store: Store, rank: int, size: int) -> Store:
    """An earlier group of the same name has left its addresses in the store, and gloo would wait for ever on them."""
    return PrefixStore(f"vgpu/{size}/{store.add(f'vgpu/{size}/groups of rank {rank}', 1)}", store)


def on_gloo(collective: Callable[..., Work], *arguments: Any) -> None:
    """Returns once gloo's threads have no more to do with the call."""
    native("wait_for_gloo")(collective(*arguments).boxed())


def all_gather_bytes(gloo: Any, data: bytes) -> list[bytes]:
    """Every rank must give the same number."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        buffers = [bytearray(data) for _ in range(gloo.size() + 1)]
        own, *gathered = (torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers)
        on_gloo(Gloo.allgather, gloo, [gathered], [own])
    return [bytes(buffer) for buffer in buffers[1:]]


def hang_up(gloo: Any) -> None:
    """Gloo has no call for this, but it closes all of a group's connections when a receive times out."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        for peer in set(range(gloo.size())) - {gloo.rank()}:
            with contextlib.suppress(RuntimeError):
                Gloo.recv(gloo, [torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
