"""Messages between two ranks. As with NCCL they go one after another, whichever their direction, or as a batch."""

import os
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch._C._distributed_c10d import Backend, Work

from vgpu._cuda.distributed.lanes import GRACE_SECONDS, Job, Lane

_Gloo: Any = Backend  # its methods, which ProcessGroupNCCL overrides
# NCCL has no tags: it matches messages by their order. These keep apart the uses of gloo's connections.
_TAG, COLLECTIVES_TAG, UNUSED_TAG = range(3)
_SLOTS = 8  # of NCCL's buffer for a connection
_DEADLOCK = (
    "Two ranks that both receive first wait for each other, and so may two that both send first: "
    "put such calls in one batch_isend_irecv."
)


class Transfer(NamedTuple):
    is_send: bool
    data: torch.Tensor


class Link:
    def __init__(self, peer: int) -> None:
        self.lane, self._peer = Lane(), peer
        size = os.environ.get("NCCL_BUFFSIZE", "")
        self._slot_bytes = max((int(size) if size.isdecimal() else 4 << 20) // _SLOTS, 1)
        self._is_connected = False  # NCCL makes a connection for the first message, with the receiver's help
        self._buffered: deque[tuple[Work, int]] = deque()  # sends that have ended for their caller, and their slots

    def exchange(self, gloo: Any, transfers: Sequence[Transfer]) -> int:
        """Starts them all, and waits for all but the sends that fit in the buffer. Returns the peer."""
        if self._peer == gloo.rank():  # gloo has no connection for that
            _copy_to_self(transfers)
            return self._peer
        awaited, timeout = [], gloo.timeout
        for is_send, data in transfers:
            slots = max(-(-data.nbytes // self._slot_bytes), 1)
            if is_send and self._is_connected and slots <= _SLOTS:
                self._buffered.append((_Gloo.send(gloo, [data.clone()], self._peer, _TAG), slots))
            else:
                awaited.append((_Gloo.send if is_send else _Gloo.recv)(gloo, [data], self._peer, _TAG))
        try:
            for work in awaited:
                work.wait(timeout)
            self._wait_for_buffer(_SLOTS, timeout)
        except RuntimeError as error:
            raise RuntimeError(f"{error}. {_DEADLOCK}" if "Timed out" in str(error) else error) from None
        self._is_connected |= any(transfer.is_send for transfer in transfers)
        return self._peer

    def flush(self, gloo: Any, seconds: float | None) -> bool:
        """The buffer is on this side, so its messages would be lost with the group. A stuck lane is left alone."""
        if not self._buffered or not self.lane.drain(GRACE_SECONDS):
            return True
        job = Job("SEND")
        job.begin(lambda: self._wait_for_buffer(0, gloo.timeout))
        self.lane.submit(job)
        return self.lane.drain(seconds)

    def _wait_for_buffer(self, slots_in_use: int, timeout: timedelta) -> None:
        while sum(slots for _, slots in self._buffered) > slots_in_use:
            self._buffered.popleft()[0].wait(timeout)


def _copy_to_self(transfers: Sequence[Transfer]) -> None:
    sources, targets = ([data for is_send, data in transfers if is_send == wanted] for wanted in (True, False))
    if [source.nbytes for source in sources] != [target.nbytes for target in targets]:
        raise RuntimeError("Trying to send to self without a matching receive in the same batch")
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
