"""Ways to put existing data on the device."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from vgpu import _machine
from vgpu._device import VGPUDevice, check_vram, init_vgpu_backend
from vram import VirtualVRAM

if TYPE_CHECKING:
    import torch


def to_vgpu(tensor: torch.Tensor, vram: VirtualVRAM | None = None) -> torch.Tensor:
    """`tensor` on the device, in `vram` if one is given: itself if it is there, else a differentiable copy."""
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"to_vgpu moves a torch.Tensor, not {type(tensor).__name__}: VGPUTensor(data) takes other data")
    check_vram(vram)
    init_vgpu_backend()
    from vgpu._backend import pools

    if isinstance(tensor, VGPUTensor) and (vram is None or pools.holds(vram, tensor)):
        return tensor
    device = pools.device_for(vram, tensor)
    with pools.using(vram, device.index):
        return tensor.to(device, copy=True)


class _OnDevice(type):
    def __instancecheck__(cls, instance: object) -> bool:
        torch, name = sys.modules.get("torch"), "cuda" if _machine.installed else "vgpu"
        return torch is not None and isinstance(instance, torch.Tensor) and instance.device.type == name


class VGPUTensor(metaclass=_OnDevice):
    """Like `torch.cuda.FloatTensor`: a constructor of ordinary tensors, and an `isinstance` test for the device.

    The result is a new leaf that holds a copy of `data`: a tensor, an array, a list or a number. `device` is
    an index, a name such as "vgpu:1", a `torch.device` or a `VGPUDevice`.
    """

    def __new__(  # type: ignore[misc]
        cls,
        data: Any,
        device: VGPUDevice | torch.device | str | int | None = None,
        requires_grad: bool = False,
        vram: VirtualVRAM | None = None,
    ) -> torch.Tensor:
        import torch

        check_vram(vram)
        init_vgpu_backend()
        from vgpu._backend import pools

        if isinstance(device, VGPUDevice):
            vram, device = vram or device.vram, device.device()
        target = pools.device_for(vram, data) if device is None else pools.parse_device(device)
        with pools.using(vram, target.index):
            if isinstance(data, torch.Tensor):
                return data.detach().to(target, copy=True).requires_grad_(requires_grad)
            return torch.tensor(data, device=target, requires_grad=requires_grad)

    def __init_subclass__(cls) -> None:
        raise TypeError("VGPUTensor makes ordinary tensors and cannot be subclassed: subclass torch.Tensor instead")
