"""Which pool and default generator each device has."""

import threading
import weakref
from contextlib import AbstractContextManager, nullcontext

import torch

from vgpu import _machine
from vgpu.bridge._library import library, placement
from vram import VirtualVRAM

NAME = "cuda" if _machine.installed else "vgpu"
MAX_DEVICES = 16  # kMaxDevices in the bridge

default_generators: list[torch.Generator] = []
seed_for_new_devices: int | None = None
cards_vram: VirtualVRAM | None = None

_lock = threading.Lock()
_last_index: weakref.WeakKeyDictionary[VirtualVRAM, int] = weakref.WeakKeyDictionary()


def bind(index: int, vram: VirtualVRAM) -> torch.device:
    """Make `vram` the newest pool of a device. Missing devices below it are made too, with default pools."""
    if not 0 <= index < MAX_DEVICES:
        raise RuntimeError(f"invalid device ordinal {index}: device_index must be from 0 to {MAX_DEVICES - 1}")
    with _lock:
        if NAME == "cuda":
            parse_device(index)  # no card can be added
        while NAME != "cuda" and len(default_generators) <= index:
            add_device()
        library().vgpu_bind(index, vram._handle.address)
        _last_index[vram] = index
    return torch.device(NAME, index)


def default_vram() -> VirtualVRAM:
    """A new pool, or else the one that all the cards share, so that they keep to its RAM budget."""
    return cards_vram or VirtualVRAM()


def add_device() -> None:
    """Make the next device, with a default pool."""
    index, vram = len(default_generators), VirtualVRAM()
    library().vgpu_bind(index, vram._handle.address)
    generator = torch.Generator(torch.device(NAME, index))
    # A script may well call torch.manual_seed before the device exists.
    generator.manual_seed(torch.initial_seed() if seed_for_new_devices is None else seed_for_new_devices)
    library().vgpu_set_default_generator(generator._cdata)  # type: ignore[attr-defined]
    default_generators.append(generator)


def parse_device(device: torch.device | str | int | None) -> torch.device:
    """An existing device of ours, with its index. None and the bare name mean the current one."""
    parsed = torch.device(NAME, device) if isinstance(device, int) else torch.device(NAME if device is None else device)
    if parsed.type != NAME:
        raise ValueError(f"Expected a {NAME} device, but got: {device}")
    index = torch.accelerator.current_device_index() if parsed.index is None else parsed.index
    if NAME == "cuda":
        with torch.cuda.device(index):  # raises a card's error
            pass
    elif index >= len(default_generators):
        raise RuntimeError(
            f"invalid device ordinal: {parsed} does not exist (the device count is {len(default_generators)}). "
            f"VGPUDevice(device_index={index}) makes it."
        )
    return torch.device(NAME, index)


def device_for(vram: VirtualVRAM | None, data: object) -> torch.device:
    """The device that `vram` was last bound to, else the one that `data` is on, else the current one."""
    if vram is not None and vram in _last_index:
        return torch.device(NAME, _last_index[vram])
    return data.device if isinstance(data, torch.Tensor) and data.device.type == NAME else parse_device(None)


def address_of_pool(tensor: torch.Tensor) -> int | None:
    address: int | None = library().vgpu_pool_of(tensor._cdata)
    return address


def holds(vram: VirtualVRAM, tensor: torch.Tensor) -> bool:
    return address_of_pool(tensor) == vram._handle.address


def is_spilling(tensor: torch.Tensor) -> bool:
    """Whether the tensor's pool has anything on disk."""
    with _lock:
        known = [*_last_index, cards_vram]
    return any(vram is not None and holds(vram, tensor) and vram.stats()["spilled"] for vram in known)


def using(vram: VirtualVRAM | None, index: int) -> AbstractContextManager[None]:
    """Put this thread's new tensors on the device into `vram`, whatever their operands."""
    return nullcontext() if vram is None else placement(vram._handle.address, index)
