"""`torch.cuda.memory`, from the cards' ledgers."""

import ctypes
from typing import Any

import torch

from vgpu._cuda import cards
from vgpu._cuda.runtime import unsupported
from vgpu.bridge._library import library
from vram import _ledger_handles

_C: Any = torch._C
_set_allocator_settings = _C._accelerator_setAllocatorSettings

_raw_blocks: dict[int, torch.Tensor] = {}
_blas_workspace_size: int | None = None  # if the program has set one


def ledger(index: int) -> _ledger_handles.Ledger:
    if not 0 <= index < library().vgpu_device_count():
        raise RuntimeError(f"Invalid device argument {index}: did you call init?")
    return cards.ledgers[index]


def _configure(text: str) -> None:
    for each in cards.ledgers:
        each.configure(text)
    _set_allocator_settings(text)  # which torch can then report


def _set_fraction(fraction: float, index: int) -> None:
    ledger(index).memory_fraction = fraction


def _record(enabled: str | None, context: str | None, stacks: str, max_entries: int, clear: bool, *rest: Any) -> None:
    if stacks not in ("python", "all"):
        raise RuntimeError("expected stacks to be 'python', or 'all'")
    torch.cuda._lazy_init()
    for each in cards.ledgers:
        each.record_history(enabled, context, max_entries, clear, skip_actions=rest[2])


def _record_legacy(enabled: bool, context: bool, max_entries: int, of_events: bool, _: bool, *rest: Any) -> None:
    _record("all" if enabled else None, "all" if of_events else "state" if context else None, "all", max_entries, *rest)


def _snapshot(options: tuple[int, int, bool] | None) -> dict[str, Any]:
    ledgers = cards.ledgers[: library().vgpu_device_count()]
    return _ledger_handles.snapshot(ledgers, include_traces=options is None or options[2])


def _enable_caching(enabled: bool) -> None:
    if not enabled:
        unsupported.refusal("turning the caching allocator off")()


def _raw_alloc(nbytes: int, stream: int) -> int:
    with torch.cuda.stream(torch.cuda.get_stream_from_external(stream)):
        block = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    _raw_blocks[block.data_ptr()] = block
    return block.data_ptr()


def _raw_delete(address: int) -> None:
    if _raw_blocks.pop(address, None) is None and address:
        raise RuntimeError(f"invalid device pointer: {address:#x}")


def _pinned_stats(reset_peaks: bool = False, reset_totals: bool = False) -> dict[str, Any]:
    figures = (ctypes.c_int64 * 8)()
    library().vgpu_pinned_stats(figures, reset_peaks, reset_totals)
    fields = ("current", "peak", "allocated", "freed")
    blocks, nbytes = (dict(zip(fields, figures[start : start + 4], strict=True)) for start in (0, 4))
    return {
        **dict.fromkeys(("allocations", "active_requests"), blocks),
        **dict.fromkeys(("allocated_bytes", "active_bytes"), nbytes),
        "num_host_alloc": blocks["allocated"],
        "num_host_free": blocks["freed"],
    }


def _get_blas_workspace_size() -> int:
    return cards.blas_workspace_size() if _blas_workspace_size is None else _blas_workspace_size


def _set_blas_workspace_size(nbytes: int | None = None) -> None:
    global _blas_workspace_size
    torch.cuda._lazy_init()
    _blas_workspace_size = nbytes
    library().vgpu_set_blas_workspace_size(_get_blas_workspace_size())


NAMES: dict[str, Any] = {
    "_accelerator_setAllocatorSettings": _configure,
    "_cuda_getAllocatorBackend": lambda: "native",
    "_cuda_cudaCachingAllocator_is_enabled": lambda: True,
    "_cuda_cudaCachingAllocator_enable": _enable_caching,
    "_cuda_cudaCachingAllocator_raw_alloc": _raw_alloc,
    "_cuda_cudaCachingAllocator_raw_delete": _raw_delete,
    "_cuda_emptyCache": _C._accelerator_emptyCache,
    "_cuda_memoryStats": lambda index: ledger(index).stats(),
    "_cuda_resetPeakMemoryStats": lambda index: ledger(index).reset_peaks(),
    "_cuda_resetAccumulatedMemoryStats": lambda index: ledger(index).reset_totals(),
    "_cuda_getMemoryFraction": lambda index: ledger(index).memory_fraction,
    "_cuda_setMemoryFraction": _set_fraction,
    "_cuda_record_memory_history": _record,
    "_cuda_record_memory_history_legacy": _record_legacy,
    "_cuda_isHistoryEnabled": lambda: cards.ledgers[0].is_recording,
    "_cuda_memoryMetadataSupported": lambda: False,
    "_cuda_memorySnapshot": _snapshot,
    "_cuda_clearCublasWorkspaces": lambda: library().vgpu_clear_blas_workspaces(),
    "_cuda_getCublasWorkspaceSize": _get_blas_workspace_size,
    "_cuda_setCublasWorkspaceSize": _set_blas_workspace_size,
    "_cuda_resetCublasWorkspaceSize": _set_blas_workspace_size,
    "_cuda_cudaHostAllocator": lambda: library().vgpu_allocator(True),
    "_cuda_hostMemoryStats": _pinned_stats,
    "_cuda_resetPeakHostMemoryStats": lambda: _pinned_stats(reset_peaks=True) and None,
    "_cuda_resetAccumulatedHostMemoryStats": lambda: _pinned_stats(reset_totals=True) and None,
    "_host_emptyCache": lambda: None,  # pinned memory is never cached
}
