"""Users' own kernels, and their way to a tensor's memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, overload

from vgpu._device import init_vgpu_backend
from vgpu._tensor import VGPUTensor

if TYPE_CHECKING:
    import numpy as np
    import torch

_Kernel = Callable[..., Any]


class Override:
    """A registered kernel. It can still be called as the function that it was."""

    def __init__(self, ops: list[Any], kernel: _Kernel) -> None:
        if not callable(kernel):
            raise TypeError(f"a kernel must be a function that takes super_fn and the op's arguments, not {kernel!r}")
        functools.update_wrapper(self, kernel, updated=())
        self._ops, self._kernel, self._is_active = ops, kernel, False
        self._blocks = 0  # `with` blocks that are open
        self._inner = kernel if isinstance(kernel, Override) else None  # of stacked decorators
        self._add()

    def _add(self) -> None:
        from vgpu._backend import overrides

        if self._inner is not None:
            self._inner._add()
        if not self._is_active:
            for op in self._ops:
                overrides.add(op, self, self._kernel)
            self._is_active = True

    def remove(self) -> None:
        """Give the op back to the kernel that it had before. Safe to call again."""
        from vgpu._backend import overrides

        if self._is_active:
            self._is_active = False
            for op in self._ops:
                overrides.remove(op, self)
        if self._inner is not None:
            self._inner.remove()

    def __enter__(self) -> Override:
        self._add()
        self._blocks += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks -= 1
        if not self._blocks:
            self.remove()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kernel(*args, **kwargs)


def _register(target: Any, kernel: _Kernel | None, *, factory: bool) -> Any:
    init_vgpu_backend()
    from vgpu._backend.overrides.lookup import find_ops

    ops = find_ops(target, factory=factory)
    return functools.partial(Override, ops) if kernel is None else Override(ops, kernel)


@overload
def implements(op: Any) -> Callable[[_Kernel], Override]: ...
@overload
def implements(op: Any, kernel: _Kernel) -> Override: ...
def implements(op: Any, kernel: _Kernel | None = None) -> Any:
    """Run `kernel(super_fn, *args, **kwargs)` in place of an op on the virtual device. Works as a decorator too.

    `op` is an overload, an op with all its overloads, a custom op, a name, or a list of these. `super_fn` is the
    kernel that would have run. The result has `remove()`, and does that at the end of a `with` block.
    """
    return _register(op, kernel, factory=False)


@overload
def implements_factory(factory: Any) -> Callable[[_Kernel], Override]: ...
@overload
def implements_factory(factory: Any, kernel: _Kernel) -> Override: ...
def implements_factory(factory: Any, kernel: _Kernel | None = None) -> Any:
    """`implements` for a factory such as `torch.ones`. The kernel gets `device`, `dtype` and the like by keyword."""
    return _register(factory, kernel, factory=True)


@contextlib.contextmanager
def host_view(tensor: torch.Tensor, *, readonly: bool = False) -> Iterator[np.ndarray[Any, Any]]:
    """A numpy array over a device tensor's own bytes, which stay in RAM for the block.

    After the block the array is read-only, and no other tensor gets its memory while it lives.
    """
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"host_view takes a tensor on the virtual device, not {type(tensor).__name__}")
    if not isinstance(tensor, VGPUTensor):
        raise ValueError(f"host_view takes a tensor on the virtual device, not on {tensor.device}: use tensor.numpy()")
    from vgpu._backend import host_view
    from vgpu._backend.adapters import dlpack

    dlpack.check_has_plain_memory(tensor, ValueError)
    if tensor._is_zerotensor():  # autograd's zeros have no memory, and must stay zeros
        tensor, readonly = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device), True
    alias = host_view.lend(tensor, writable=not readonly)
    try:
        with torch._C._DisableTorchDispatch():
            array = alias.numpy()
    except TypeError:
        host_view.unpin(alias)
        raise TypeError(
            f"numpy has no dtype for {tensor.dtype}: pass tensor.view(torch.uint{8 * tensor.itemsize}) to get its bits"
        ) from None
    if readonly:
        array.flags.writeable = False
    try:
        yield array
    finally:
        array.flags.writeable = False  # the pager would not know of a write
        host_view.unpin(alias)
