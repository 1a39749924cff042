"""Finds the allocations that a kernel can reach. All are held in RAM, and any other access to a card is out of bounds.

Types are known only for the parameters themselves, so the search is that of a conservative garbage collector: a word
that points into an allocation is taken for a pointer.
"""

import ctypes
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from vgpu._cuda.device_code import launch
from vgpu._cuda.device_code.launch import Buffer, Launch
from vgpu._cuda.extensions.runtime import addresses, native

_LARGEST_SEARCHED = 1 << 20  # unless a parameter points to it, and has a type that can hold pointers
_WORD = ctypes.sizeof(ctypes.c_void_p)


class Pointer(NamedTuple):
    name: str  # for an error's text
    address: int
    flags: int = 0  # a parameter's own, and none for a mere word


def _words(name: str, start: int, nbytes: int) -> list[Pointer]:
    find = native.runtime().vgpu_find_pointers
    if not (count := find(start, nbytes, None, 0)):
        return []
    found = (ctypes.c_size_t * count)()
    find(start, nbytes, found, count)
    return [Pointer(name, address) for address in sorted(set(found))]


def in_arguments(kernel: native.Kernel, arguments: bytes) -> Iterator[Pointer]:
    """Those whose type says that they are pointers come first."""
    parameters = kernel.named_parameters()
    for name, each in parameters:
        if each.flags:
            yield Pointer(f"`{name}`", int.from_bytes(arguments[each.offset :][:_WORD], sys.byteorder), each.flags)
    start = ctypes.cast(ctypes.c_char_p(arguments), ctypes.c_void_p).value or 0
    for name, each in parameters:
        if not each.flags and each.nbytes >= _WORD:
            yield from _words(f"a tensor in `{name}`", start + each.offset, each.nbytes)


def tensor_of(buffer: Buffer) -> torch.Tensor:
    device = torch.device("cuda", addresses.card_holding(buffer.start))
    return addresses.tensor_on(range(buffer.start, buffer.end), device)


def gather(work: Launch, kernel: native.Kernel, arguments: bytes) -> None:
    """Adds them to the launch's buffers, and pins them. Under `fit` this raises at one that has no bytes."""
    pointers = list(in_arguments(kernel, arguments))
    native.runtime().vgpu_find_variables(kernel.run, variables := (ctypes.c_size_t * 2)())
    pointers += _words("a tensor that a variable points to", *variables)
    searched = set()
    for pointer in pointers:  # which grows meanwhile
        known = len(work.buffers)
        # A pointer to the end of an array may be the kernel's only one.
        if buffer := work.find(pointer.address) or work.find(pointer.address - 1):
            region = range(buffer.start, buffer.end)
            if len(work.buffers) > known:
                buffer.name = pointer.name
                work.pin(buffer, not pointer.flags & native.TO_CONSTANT)
        else:
            region = addresses.pinned(pointer.address)
        may_hold_pointers = not pointer.flags & native.TO_NUMBERS if pointer.flags else len(region) <= _LARGEST_SEARCHED
        if region and may_hold_pointers and region not in searched:
            searched.add(region)
            name = f"a tensor that {pointer.name} points to" if pointer.flags else pointer.name
            pointers += _words(name, region.start, len(region))


def have_placeholders(work: Launch) -> bool:
    return any(launch.has_placeholders(tensor_of(buffer)) for buffer in work.buffers)
