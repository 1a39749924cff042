"""A card's properties and launch limits, as the runtime gives them."""

import ctypes
import math
from ctypes import c_int, c_size_t

from vgpu._cuda import cards, errors

DEFAULT_SHARED = 48 << 10  # more needs cudaFuncSetAttribute
MOST_THREADS, LARGEST_BLOCK, LARGEST_GRID = 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535)

# By compute capability, from the programming guide. The others have 32.
_RESIDENT_BLOCKS = {(7, 5): 16, (8, 6): 16, (8, 9): 24}

_SIZES = "totalGlobalMem totalConstMem sharedMemPerBlock sharedMemPerBlockOptin sharedMemPerMultiprocessor"
_COUNTS = """
    major minor multiProcessorCount warpSize l2CacheSize memoryBusWidth clockRate memoryClockRate
    maxThreadsPerBlock maxThreadsPerMultiProcessor maxBlocksPerMultiProcessor
    maxThreadsDim0 maxThreadsDim1 maxThreadsDim2 maxGridSize0 maxGridSize1 maxGridSize2
    regsPerBlock regsPerMultiprocessor cooperativeLaunch
"""
# By their numbers in cudaDeviceAttr.
ATTRIBUTES = {
    1: "maxThreadsPerBlock",
    **{2 + axis: f"maxThreadsDim{axis}" for axis in range(3)},
    **{5 + axis: f"maxGridSize{axis}" for axis in range(3)},
    **{8: "sharedMemPerBlock", 9: "totalConstMem", 10: "warpSize", 12: "regsPerBlock", 13: "clockRate"},
    **{16: "multiProcessorCount", 36: "memoryClockRate", 37: "memoryBusWidth", 38: "l2CacheSize"},
    **{39: "maxThreadsPerMultiProcessor", 75: "major", 76: "minor", 81: "sharedMemPerMultiprocessor"},
    **{82: "regsPerMultiprocessor", 95: "cooperativeLaunch", 97: "sharedMemPerBlockOptin"},
    106: "maxBlocksPerMultiProcessor",
}


class Properties(ctypes.Structure):
    """cudaDeviceProp, as in runtime_types.h."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        *((name, c_size_t) for name in _SIZES.split()),
        *((name, c_int) for name in _COUNTS.split()),
    )


def of_card() -> Properties:
    card = cards.profile
    sizes = (card.memory, 64 << 10, DEFAULT_SHARED, card.shared_memory_per_block, card.shared_kib << 10)
    clocks = (card.clock_mhz * 1000, card.memory_clock_mhz * 1000)
    parts = (*card.capability, card.multiprocessors, 32, int(card.l2_mib * 2**20), card.memory_bus_bits, *clocks)
    residents = (card.threads_per_multiprocessor, _RESIDENT_BLOCKS.get(card.capability, 32))
    limits = (MOST_THREADS, *residents, *LARGEST_BLOCK, *LARGEST_GRID, 65536, 65536)
    return Properties(card.name.encode(), *sizes, *parts, *limits, 1)


def blocks_per_multiprocessor(threads: int, shared: int) -> int:
    """The most that can be resident. A kernel's registers could lower it, and are not known."""
    card = cards.profile
    reserved = (card.shared_kib << 10) - card.shared_memory_per_block
    by_threads = card.threads_per_multiprocessor // (math.ceil(threads / 32) * 32)
    return min(
        by_threads, (card.shared_kib << 10) // max(shared + reserved, 1), _RESIDENT_BLOCKS.get(card.capability, 32)
    )


def check_device(index: int) -> None:
    if not 0 <= index < len(cards.visible):
        raise errors.cuda_error(errors.INVALID_DEVICE)
