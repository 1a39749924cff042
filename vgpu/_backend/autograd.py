"""Runs backward on the thread that calls it.

Torch's engine would use a thread for each device. It makes them at the process's first backward, so a device
that comes later hits an internal assert, and one that is still tidying up at exit aborts the process. The
switch that turns them off is per thread, so it is set around every call.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from vgpu._backend import pools
from vgpu.bridge._library import placement

after_backward: list[Callable[[], None]] = []  # called when an outermost `backward()` ends


class _Engine(torch._C._ImperativeEngine):  # type: ignore[name-defined,misc]
    def run_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False), _pool_of_first(tensors):
            gradients = super().run_backward(tensors, *args, **kwargs)
        if kwargs.get("accumulate_grad") and torch._C._current_graph_task_id() == -1:
            for listener in after_backward:
                listener()
        return gradients


def _pool_of_first(roots: Any) -> AbstractContextManager[None]:
    """Some derivative formulas call factories by device name. Their tensors belong with the root's."""
    for root in roots:
        if isinstance(root, torch.Tensor) and (pool := pools.address_of_pool(root)):
            return placement(pool, root.device.index, forced=False)
    return nullcontext()


def install() -> None:
    torch.autograd.Variable._execution_engine = _Engine()  # type: ignore[attr-defined]
