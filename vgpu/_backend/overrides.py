"""Puts users' Python kernels in front of the device's own.

An op has a kernel of ours in the dispatcher only while it has an override, so the others pay nothing.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_leaves, tree_map

from vgpu._backend import pools
from vgpu.bridge._library import library

Kernel = Callable[..., Any]

BACKEND = "CUDA" if pools.NAME == "cuda" else "PrivateUse1"
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

_lock = threading.Lock()
_chains: dict[OpOverload, "_Chain"] = {}


class _Running(threading.local):
    """The overrides that this thread is inside. They do not see the ops that they call themselves."""

    owners: tuple[object, ...] = ()


_running = _Running()


@contextlib.contextmanager
def overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def find_ops(target: Any, *, factory: bool) -> list[OpOverload]:
    if isinstance(target, list | tuple | set) and target:
        return list(dict.fromkeys(op for item in target for op in find_ops(item, factory=factory)))
    name = str(getattr(target, "__name__", target))
    found = getattr(target, "_opoverload", target)  # of a torch.library.custom_op
    if isinstance(target, str):
        found = _by_name(target)
    elif factory and callable(target) and getattr(torch, name, None) is target:
        found = getattr(torch.ops.aten, name, None)
    if isinstance(found, OpOverloadPacket):
        ops = [op for op in (getattr(found, overload) for overload in found.overloads()) if _is_dispatched(op)]
        ops = [op for op in ops if not any(argument.is_out for argument in op._schema.arguments)] or ops
    elif isinstance(found, OpOverload):
        ops = [found] if _is_dispatched(found) else []
    elif factory and found is None:
        ops = []
    else:
        example = "a factory such as torch.ones" if factory else "an op such as torch.ops.aten.add.Tensor"
        raise TypeError(f"expected {example}, not {target!r}")
    if not ops:
        raise ValueError(
            f"{name} has no kernel of its own that could be replaced. Name the ops that it calls instead: "
            "torch.tensor and torch.as_tensor fill a CPU tensor, and move it with torch.ops.aten._to_copy."
        )
    if factory and not (ops := [op for op in ops if any(a.name == "device" for a in op._schema.arguments)]):
        raise ValueError(f"{name} is not a factory, since it takes no device: use vgpu.implements")
    return ops


def _by_name(text: str) -> Any:
    found: Any = torch.ops
    try:
        for part in text.replace("::", ".").split("."):
            found = getattr(found, part)
    except AttributeError:
        raise ValueError(f"there is no op {text!r}: define it first, and name it like 'aten::add.Tensor'") from None
    return found


def _is_dispatched(op: OpOverload) -> bool:
    return bool(torch._C._dispatch_has_kernel(op.name()))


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
            _chains.pop(op).registrations.reset()


class _Chain:
    """One op's overrides. The newest runs, and its `super_fn` is the one before it."""

    def __init__(self, op: OpOverload) -> None:
        self._op, self._schema = op, op._schema
        self.overrides: tuple[tuple[object, Kernel], ...] = ()
        self._tensor_arguments = {
            a.name for a in self._schema.arguments if str(a.type) in ("Tensor", "Optional[Tensor]")
        }
        has = torch._C._dispatch_has_kernel_for_dispatch_key
        # Such an op has no derivative but that of its parts, and a kernel for the device alone would hide them.
        is_composite = has(op.name(), "CompositeImplicitAutograd") and (
            has(op.name(), f"Autograd{BACKEND}") or not has(op.name(), BACKEND)
        )
        keys = [f"Autograd{BACKEND}", BACKEND] if is_composite else [BACKEND]
        kernels = {key: self._make_kernel(key) for key in keys}  # before any of them changes what the others find
        self.registrations = torch._C._dispatch_library("IMPL", op.namespace, "")
        with overriding():
            for key, kernel in kernels.items():
                self.registrations.impl(op.name().partition("::")[2], key, kernel, True)  # type: ignore[call-arg]

    def _make_kernel(self, key: str) -> Kernel:
        built_in = torch.library.get_kernel(self._op, key)

        def kernel(keys: torch._C.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
            host_results: list[Any] = []

            def last(*args: Any, **kwargs: Any) -> Any:
                args, kwargs = self._with_numbers_wrapped(args, kwargs)
                result = built_in.call_boxed(keys, *args, **kwargs)
                host_results.extend(t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.is_cpu)
                return result

            operands = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
            waiting = [entry for entry in self.overrides if entry[0] not in _running.owners]
            # Above autograd the operands may be a tracer's, or wrappers such as DTensor, which have no memory.
            if not waiting or (key != BACKEND and not all(map(pools.address_of_pool, _on_device(operands)))):
                return last(*args, **kwargs)
            call: Kernel = last
            for owner, override in waiting:
                call = _bind(owner, override, call)
            result = self._checked(call(*args, **kwargs), args, kwargs, operands, host_results)
            if key != BACKEND and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
                return self._with_gradient(result, lambda: last(*args, **kwargs))
            return result

        return kernel

    def _with_numbers_wrapped(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The 2 of `x + 2` reaches a Python kernel as a number, and must go back as the tensor that it was."""

        def wrap(name: str, value: Any) -> Any:
            if name not in self._tensor_arguments or type(value) not in _NUMBER_DTYPES:
                return value
            tensor = torch.tensor(value, dtype=_NUMBER_DTYPES[type(value)], device="cpu")
            library().vgpu_wrap_number(tensor._cdata)
            return tensor

        named = [wrap(argument.name, value) for argument, value in zip(self._schema.arguments, args, strict=False)]
        return (*named, *args[len(named) :]), {name: wrap(name, value) for name, value in kwargs.items()}

    def _checked(self, result: Any, args: Any, kwargs: Any, operands: list[Any], host_results: list[Any]) -> Any:
        """Arrays and CPU tensors are moved to the device, and an op that returns its operand need not."""
        returns = self._schema.returns
        if result is None and returns:
            given = {**dict(zip((a.name for a in self._schema.arguments), args, strict=False)), **kwargs}
            written = [given[a.name] for a in self._schema.arguments if a.is_write and a.name in given]
            if len(written) == len(returns) and all(value.alias_info for value in returns):
                return written[0] if len(written) == 1 else tuple(written)
            if not str(returns[0].type).startswith("Optional"):
                raise TypeError(f"the kernel for {self._op} returned None, but the op is {self._schema}")
        if not any("Tensor" in str(value.type) for value in returns):
            return result
        device = kwargs.get("device") or next((t.device for t in _on_device(operands)), None)
        device = device or next((value for value in args if isinstance(value, torch.device)), pools.NAME)

        def move(value: Any) -> Any:
            if isinstance(value, np.ndarray) or (isinstance(value, np.generic) and len(returns) == 1):
                return torch.tensor(np.asarray(value).copy(), device=device)
            is_stray = isinstance(value, torch.Tensor) and value.is_cpu
            return value.to(device) if is_stray and not any(value is t for t in (*operands, *host_results)) else value

        return tree_map(move, result)

    def _with_gradient(self, result: Any, built_in: Callable[[], Any]) -> Any:
        """A result that autograd did not see being made gets the gradient of the built-in op's."""
        tensors = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        if any(t.requires_grad for t in tensors) or not any(t.is_floating_point() or t.is_complex() for t in tensors):
            return result
        if self._schema.is_mutable:
            raise RuntimeError(
                f"autograd cannot follow the kernel for {self._op}, which changes its operand and has no derivative "
                "of its own: write it with torch's ops or super_fn"
            )

        def graft(ours: Any, theirs: Any) -> Any:
            return _Graft.apply(theirs, ours) if isinstance(theirs, torch.Tensor) and theirs.requires_grad else ours

        reference = built_in()
        if isinstance(reference, list | tuple):
            return type(reference)(map(graft, result, reference))
        return graft(result, reference)


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return gradient, None


def _on_device(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.device.type == pools.NAME]


def _bind(owner: object, override: Kernel, super_fn: Kernel) -> Kernel:
    def call(*args: Any, **kwargs: Any) -> Any:
        outer = _running.owners
        _running.owners = (*outer, owner)
        try:
            return override(super_fn, *args, **kwargs)
        finally:
            _running.owners = outer

    return call
