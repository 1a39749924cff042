"""Puts users' Python kernels in front of the device's own.

An op has a kernel of ours in the dispatcher only while it has an override, so the others pay nothing.
"""

import contextlib
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils.weak import WeakTensorKeyDictionary

from vgpu._backend import pools
from vgpu._backend.overrides import gradients, values

Kernel = Callable[..., Any]

BACKEND = "CUDA" if pools.NAME == "cuda" else "PrivateUse1"

_lock = threading.Lock()
_chains: dict[OpOverload, "_Chain"] = {}
# Torch frees a kernel when it is removed, even if another thread has entered it and is waiting for the GIL.
_retired: deque[Any] = deque(maxlen=4096)


class _Running(threading.local):
    """The overrides that this thread is inside. They do not see the ops that they call themselves."""

    owners: tuple[object, ...] = ()


_running = _Running()


@contextlib.contextmanager
def overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def add(op: OpOverload, owner: object, kernel: Kernel) -> None:
    with _lock:
        if op not in _chains:
            _chains[op] = _Chain(op)
        _chains[op].overrides += ((owner, kernel),)


def remove(op: OpOverload, owner: object) -> None:
    with _lock:
        chain = _chains[op]
        chain.overrides = tuple(entry for entry in chain.overrides if entry[0] is not owner)
        if not chain.overrides:
            _chains.pop(op).close()


class _Chain:
    """One op's overrides. The newest runs, and its `super_fn` is the one before it."""

    def __init__(self, op: OpOverload) -> None:
        self._op = op
        self.overrides: tuple[tuple[object, Kernel], ...] = ()
        has = torch._C._dispatch_has_kernel_for_dispatch_key
        # Such an op has no derivative but that of its parts, and a kernel for the device alone would hide them.
        is_composite = has(op.name(), "CompositeImplicitAutograd") and (
            has(op.name(), f"Autograd{BACKEND}") or not has(op.name(), BACKEND)
        )
        self._keys = [f"Autograd{BACKEND}", BACKEND] if is_composite else [BACKEND]
        kernels = {key: self._make_kernel(key) for key in self._keys}  # before one changes what another finds
        self._registrations = torch._C._dispatch_library("IMPL", op.namespace, "")
        with overriding():
            for key, kernel in kernels.items():
                self._registrations.impl(op.name().partition("::")[2], key, kernel, True)  # type: ignore[call-arg]

    def close(self) -> None:
        _retired.extend(torch.library.get_kernel(self._op, key) for key in self._keys)
        self._registrations.reset()

    def _make_kernel(self, key: str) -> Kernel:
        built_in = torch.library.get_kernel(self._op, key)

        def kernel(keys: torch._C.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
            built_in_results = WeakTensorKeyDictionary()

            def last(*args: Any, **kwargs: Any) -> Any:
                args, kwargs = values.with_numbers_wrapped(self._op, args, kwargs)
                result = built_in.call_boxed(keys, *args, **kwargs)
                for tensor in values.tensors_in(result):
                    built_in_results[tensor] = None
                return result

            operands = values.on_device(values.tensors_in((args, kwargs)))
            waiting = [entry for entry in self.overrides if entry[0] not in _running.owners]
            # Above autograd the operands may be a tracer's, or wrappers such as DTensor, which have no memory.
            if not waiting or (key != BACKEND and not all(map(pools.address_of_pool, operands))):
                return last(*args, **kwargs)
            call: Kernel = last
            for owner, override in waiting:
                call = self._bind(owner, override, call, built_in_results)
            result = call(*args, **kwargs)
            if key != BACKEND and torch.is_grad_enabled():
                return gradients.with_gradient(self._op, result, last, args, kwargs)
            return result

        return kernel

    def _bind(
        self, owner: object, override: Kernel, super_fn: Kernel, built_in_results: WeakTensorKeyDictionary
    ) -> Kernel:
        def call(*args: Any, **kwargs: Any) -> Any:
            outer = _running.owners
            _running.owners = (*outer, owner)
            try:
                return values.as_result(self._op, override(super_fn, *args, **kwargs), args, kwargs, built_in_results)
            finally:
                _running.owners = outer

        return call
