"""What is at an address that an extension gives."""

import ctypes

import torch

from vgpu.bridge._library import library

_Range = ctypes.c_size_t * 2


def _found(function: str, address: int) -> range:
    getattr(library(), function)(address, found := _Range())
    return range(found[0], found[0] + found[1])


def allocation(address: int) -> range:
    """The whole allocation on a card, or else an empty range."""
    return _found("vgpu_find_allocation", address)


def pinned(address: int) -> range:
    return _found("vgpu_find_pinned", address)


def card_holding(address: int) -> int:
    """One that another process has shared is taken to be on the current card."""
    card: int = library().vgpu_card_holding(address)
    return torch.cuda.current_device() if card < 0 else card


def tensor_on(addresses: range, device: torch.device) -> torch.Tensor:
    """Those bytes, which it does not own."""
    storage = torch._C._construct_storage_from_data_pointer(addresses.start, device, len(addresses))
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def write(address: int, kind: type, value: object) -> None:
    """Gives a call's result, as one of ctypes' types."""
    kind.from_address(address).value = value  # type: ignore[attr-defined]
