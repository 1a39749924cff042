"""Runs calls behind the caller's back, in order, as a CUDA stream would."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import OpType, Work  # type: ignore[attr-defined]

from vgpu._backend import loans

THREAD_NAME = "vgpu collectives"

# Does the part of a call that waits for other ranks. A receive may return the sender's rank.
Step = Callable[[], Any]


class Job:
    """One call: the Work that its caller gets, and the operands that stay pinned until it ends."""

    def __init__(self, kind: str) -> None:
        self._kind = int(getattr(OpType, kind))
        self.results: Sequence[torch.Tensor] = ()
        self._aliases: list[torch.Tensor] = []

    def lend(self, tensor: torch.Tensor, *, writable: bool) -> torch.Tensor:
        self._aliases.append(loans.lend(tensor, writable=writable))
        return self._aliases[-1]

    def unpin(self) -> None:
        while self._aliases:
            loans.unpin(self._aliases.pop())

    def begin(self, step: Step) -> None:
        self._step = step
        self.boxed = torch.ops._vgpu.begin_work.default(list(self.results), self._kind)
        self.work = Work.unbox(self.boxed)

    def run(self) -> None:
        """An error goes to whoever waits for the Work."""
        source, error = None, None
        try:
            source = self._step()
        except Exception as raised:
            error = str(raised)
        finally:
            del self._step
            self.unpin()
        torch.ops._vgpu.end_work.default(self.boxed, error, source if type(source) is int else -1)


class Lane:
    """It has a thread only while it has jobs."""

    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_busy = False

    def submit(self, job: Job) -> None:
        with self._lock:
            self._jobs.append(job)
            if not self._is_busy:
                self._is_busy = True
                self._thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._is_busy = bool(self._jobs)
                if not self._is_busy:
                    return
            self._jobs[0].run()
            self._jobs.popleft()

    def holds(self, work: Work) -> bool:
        return any(job.work is work for job in self._jobs.copy())

    def drain(self, seconds: float | None = None) -> bool:
        """Returns whether every job has ended."""
        with self._lock:
            thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(seconds)
        return not self._is_busy
