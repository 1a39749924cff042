"""`VGPUDevice`: a device index and a pool, with torch's factories bound to both."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vram import VirtualVRAM

if TYPE_CHECKING:
    import torch


def init_vgpu_backend() -> bool:
    """Make "vgpu" a torch device, building the bridge if need be. Safe to call again. Returns True."""
    from vgpu.bridge._build import find_torch

    find_torch()  # an unsupported torch gets its own message before the backend trips over it
    import torch  # noqa: F401 (this may install the cards, and so decide the device's name)

    from vgpu._backend import install

    install()
    return True


def check_vram(vram: object) -> None:
    if vram is not None and not isinstance(vram, VirtualVRAM):
        raise TypeError(f"vram must be a VirtualVRAM, such as VirtualVRAM('4GiB'), not {type(vram).__name__}")


def _factory(name: str) -> Callable[..., torch.Tensor]:
    def factory(self: VGPUDevice, *args: Any, **kwargs: Any) -> torch.Tensor:
        import torch

        from vgpu._backend import pools

        asked = kwargs.pop("device", None)
        if asked is not None and torch.device(asked) not in (self.device(), torch.device(self.device().type)):
            raise ValueError(f"{self!r}.{name} makes tensors on {self}: for {asked}, use torch.{name}")
        with pools.using(self.vram, self.device_index):
            tensor: torch.Tensor = getattr(torch, name)(*args, **kwargs, device=self.device())
        return tensor

    factory.__name__, factory.__qualname__ = name, f"VGPUDevice.{name}"
    factory.__doc__ = f"`torch.{name}`, on this device and in its pool."
    return factory


class VGPUDevice:
    """The device `vgpu:<device_index>`, with its memory in `vram` (by default a new `VirtualVRAM()`).

    From now on the device's name means this pool. Earlier facades for the index keep their own pools,
    and their tensors stay valid.
    """

    def __init__(self, vram: VirtualVRAM | None = None, device_index: int = 0) -> None:
        check_vram(vram)
        if isinstance(device_index, bool) or not hasattr(device_index, "__index__"):
            raise TypeError(f"device_index must be an integer, not {type(device_index).__name__}")
        init_vgpu_backend()
        from vgpu._backend import pools

        self._vram = pools.default_vram() if vram is None else vram
        self._device = pools.bind(operator.index(device_index), self._vram)

    @property
    def vram(self) -> VirtualVRAM:
        return self._vram

    @property
    def device_index(self) -> int:
        return self._device.index

    def device(self) -> torch.device:
        return self._device

    def __str__(self) -> str:
        return str(self._device)

    def __repr__(self) -> str:
        return f"VGPUDevice({self})"

    tensor = _factory("tensor")
    empty = _factory("empty")
    empty_strided = _factory("empty_strided")
    zeros = _factory("zeros")
    ones = _factory("ones")
    full = _factory("full")
    eye = _factory("eye")
    arange = _factory("arange")
    linspace = _factory("linspace")
    logspace = _factory("logspace")
    rand = _factory("rand")
    randn = _factory("randn")
    randint = _factory("randint")
    randperm = _factory("randperm")
    empty_like = _factory("empty_like")
    zeros_like = _factory("zeros_like")
    ones_like = _factory("ones_like")
    full_like = _factory("full_like")
    rand_like = _factory("rand_like")
    randn_like = _factory("randn_like")
    randint_like = _factory("randint_like")
