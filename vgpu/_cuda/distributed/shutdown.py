"""What becomes of messages and calls that are still under way when the process ends."""

import atexit
import sys
import threading
import time

from vgpu._cuda.distributed import groups
from vgpu._cuda.distributed.queues import GRACE_SECONDS, drain_all
from vgpu._cuda.distributed.transport import hang_up


def _has_crashed() -> bool:
    return hasattr(sys, "last_value")


def _deliver_messages() -> None:
    if not _has_crashed():
        for backend in list(groups.backends.values()):
            if not backend.flush():
                backend.abort()


def _end_calls() -> None:
    """A thread that is still inside gloo when Python ends would abort the process."""
    if not drain_all(0 if _has_crashed() else GRACE_SECONDS):
        for backend in list(groups.backends.values()):
            backend.fail(f"rank {backend.rank()} ended with this call still under way")
        for gloo in list(groups.gloo_in_use.values()):
            hang_up(gloo)
        drain_all(GRACE_SECONDS)
    _deliver_messages()
    if groups.backends or groups.gloo_in_use:
        time.sleep(0.02)  # gloo's threads need the GIL to let go of the last call's CPU tensors


def install() -> None:
    atexit.register(_end_calls)
    threading._register_atexit(_deliver_messages)  # type: ignore[attr-defined]  # also in multiprocessing's forks
