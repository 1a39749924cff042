"""`torch.vgpu`: what torch and libraries expect of a device's module, after `torch.cuda`."""

from collections.abc import Iterable

import torch
from torch import Event, Stream
from torch.accelerator import current_device_index as current_device
from torch.accelerator import (
    current_stream,
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
    set_stream,
    synchronize,
)
from torch.accelerator import get_memory_info as mem_get_info

from vgpu._backend import pools as _pools

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "default_generators",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]

_Device = torch.device | str | int | None

default_generators = _pools.default_generators

_initialized = True  # without it, activation checkpointing would not replay the device's random numbers


def device_count() -> int:
    return len(default_generators)


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False  # a forked child has its own copy of the generators


def is_bf16_supported() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def set_device(device: _Device) -> None:
    torch.accelerator.set_device_index(_pools.parse_device(device))


class device(torch.accelerator.device_index):
    """A context in which the bare name means this device. None or a negative index changes nothing."""

    def __init__(self, device: _Device) -> None:
        unchanged = device is None or (isinstance(device, int) and device < 0)
        super().__init__(None if unchanged else _pools.parse_device(device).index)


def stream(stream: Stream | None) -> Stream:
    """A context in which `stream` is current. None changes nothing."""
    return current_stream() if stream is None else stream


def _get_generator(device: _Device = None) -> torch.Generator:
    return default_generators[_pools.parse_device(device).index]


def manual_seed(seed: int) -> None:
    _get_generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in default_generators:
        generator.manual_seed(int(seed))
    _pools.seed_for_new_devices = int(seed)


def seed() -> None:
    _get_generator().seed()


def seed_all() -> None:
    manual_seed_all(_get_generator().seed())


def initial_seed() -> int:
    return _get_generator().initial_seed()


def get_rng_state(device: _Device = None) -> torch.Tensor:
    return _get_generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in default_generators]


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    _get_generator(device).set_state(new_state)


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
