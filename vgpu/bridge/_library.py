"""The bridge's exported functions (csrc/exports.cpp), loaded with ctypes."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from vgpu.bridge._build import find_or_build
from vgpu.bridge._recipe import Recipe
from vgpu.bridge._sources import BridgeError

_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "vgpu_install": (c_char_p, [c_void_p, c_void_p]),
    "vgpu_route": (c_char_p, [c_char_p, c_char_p, c_char_p, ctypes.POINTER(Recipe)]),
    "vgpu_bind": (c_char_p, [c_int, c_void_p]),
    "vgpu_set_default_generator": (None, [c_void_p]),
    "vgpu_describe_card": (None, [ctypes.c_int64, c_bool]),
    "vgpu_set_in_cudnn_rnn": (None, [c_bool]),
    "vgpu_draw_uniform_rows": (None, [*[ctypes.c_uint64] * 2, c_void_p, c_void_p, *[ctypes.c_int64] * 2]),
    "vgpu_pool_of": (c_void_p, [c_void_p]),
    "vgpu_push_placement": (None, [c_void_p, c_int]),
    "vgpu_push_placement_of": (c_bool, [c_void_p]),
    "vgpu_pop_placement": (None, []),
    "vgpu_wrap_number": (None, [c_void_p]),
    "vgpu_adapt_exchange_table": (c_char_p, [c_void_p]),
    "vgpu_register_collectives": (c_char_p, []),
    "vgpu_release_gil_in": (c_char_p, [c_char_p, c_char_p]),
    "vgpu_set_ledger": (None, [c_int, c_void_p]),
    "vgpu_device_count": (c_int, []),
    "vgpu_in_bad_fork": (c_bool, []),
    "vgpu_take_usage": (c_bool, []),
    "vgpu_allocator": (c_void_p, [c_bool]),
    "vgpu_set_pinned": (None, [c_void_p, c_size_t]),
    "vgpu_is_pinned": (c_bool, [c_void_p]),
    "vgpu_limit_pinned_cache": (None, [c_size_t, c_size_t]),
    "vgpu_empty_pinned_cache": (None, []),
    "vgpu_reset_pinned_stats": (None, [c_bool]),
    "vgpu_pinned_stats": (None, [c_void_p]),
    "vgpu_synchronize_device": (None, [c_int]),
    "vgpu_synchronize_stream": (None, [c_int, ctypes.c_int64]),
    "vgpu_milliseconds_between": (ctypes.c_double, [c_void_p, c_void_p]),
    "vgpu_arm_race_checker": (None, [c_void_p]),
    "vgpu_check_host_read": (None, [c_char_p, c_void_p]),
    "vgpu_check_event_is_done": (None, [c_void_p]),
    "vgpu_forget_reported_races": (None, []),
    "vgpu_count_race_records": (ctypes.c_int64, []),
    "vgpu_stop_reporting_on_this_thread": (None, []),
    "vgpu_start_gpu_trace": (None, []),
    "vgpu_install_profiler": (None, [c_char_p]),
    "vgpu_pause_profiler": (None, [c_bool]),
    "vgpu_report_out_of_memory": (None, [c_int, ctypes.c_int64, c_size_t, c_size_t]),
    "vgpu_give_block": (None, [c_void_p, c_void_p]),
    "vgpu_set_launch_callback": (None, [c_void_p]),
    "vgpu_bypass_cache": (None, []),
    "vgpu_report_implicit_syncs": (None, [c_bool]),
    "vgpu_size_blas_workspaces": (None, [c_void_p]),
    "vgpu_book_blas_lt_workspace": (c_char_p, [c_int, c_size_t]),
    "vgpu_watch_blas_workspaces": (None, [c_void_p]),
    "vgpu_watch_cudnn_workspaces": (None, [c_void_p]),
    "vgpu_set_largest_computed": (None, [c_size_t]),
    "vgpu_largest_computed": (c_size_t, []),
    "vgpu_has_placeholders": (c_bool, [c_void_p]),
    "vgpu_mark_skipped": (c_char_p, [c_void_p, c_bool]),
    "vgpu_allow_deferral": (c_char_p, [c_size_t]),
    "vgpu_set_deferred": (c_char_p, [c_void_p, c_bool]),
    "vgpu_pause_deferral": (c_bool, [c_bool]),
    "vgpu_try_clear_pages": (c_bool, [c_void_p]),
    "vgpu_is_untouched": (c_bool, [c_void_p]),
    "vgpu_is_private": (c_bool, [c_void_p]),
    "vgpu_find_allocation": (None, [c_void_p, c_void_p]),
    "vgpu_find_pinned": (None, [c_void_p, c_void_p]),
    "vgpu_card_holding": (c_int, [c_void_p]),
    "vgpu_extension_services": (c_void_p, []),
    "vgpu_pin": (c_char_p, [c_void_p, c_void_p, c_bool, c_void_p]),
    "vgpu_unpin": (c_char_p, [c_void_p, c_size_t]),
    "vgpu_report_launch": (c_char_p, [c_char_p, c_int, ctypes.c_int64, *[c_void_p, c_size_t] * 2, ctypes.c_int64]),
    "vgpu_ledger_address": (c_size_t, [c_void_p]),
    "vgpu_count_memory_use": (None, []),
    "vgpu_read_memory_use": (None, [c_void_p, c_bool]),
    "vgpu_clear_blas_workspaces": (None, []),
    # graphs/exports.cpp
    "vgpu_register_graphs": (None, []),
    "vgpu_begin_capture": (None, [ctypes.c_int64, c_int, ctypes.c_uint64]),
    "vgpu_end_capture": (c_int, [ctypes.c_int64]),
    "vgpu_destroy_graph": (None, [ctypes.c_int64]),
    "vgpu_graph_size": (c_size_t, [ctypes.c_int64]),
    "vgpu_capture_of": (ctypes.c_int64, [c_int, ctypes.c_int64]),
    "vgpu_refuse_waiting": (c_int, [c_int, ctypes.c_int64]),
    "vgpu_private_pool_uses": (c_int, [c_int, ctypes.c_uint64]),
    "vgpu_empty_private_pool": (None, [c_int, ctypes.c_uint64]),
    "vgpu_begin_route": (None, [c_int, ctypes.c_uint64, c_bool, ctypes.c_int64]),
    "vgpu_end_route": (c_bool, [c_int, ctypes.c_uint64]),
    "vgpu_refund_booking": (c_bool, [c_void_p]),
    "vgpu_owns_memory": (c_bool, [c_void_p]),
    "vgpu_disown": (None, [c_void_p]),
    "vgpu_forbid_tensor": (None, [c_void_p, c_char_p]),
    "vgpu_forbid_storage": (None, [c_void_p, c_char_p]),
}


def _raise_if_failed(message: Any, *_: object) -> Any:
    if message is not None:
        raise RuntimeError(message.decode(errors="replace"))


@functools.cache
def library() -> ctypes.CDLL:
    """The loaded bridge. Torch's own libraries must be loaded already."""
    path = find_or_build()
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise BridgeError(
            f"vgpu could not load its bridge: {error}. Delete {path} to have it built again, or set VGPU_CACHE_DIR "
            "to a folder that allows executable files."
        ) from error
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
        if result is c_char_p:
            function.errcheck = _raise_if_failed
    return loaded


@contextmanager
def placement(pool: int, index: int) -> Iterator[None]:
    """Send this thread's new tensors on a device to `pool`, whatever their operands."""
    library().vgpu_push_placement(pool, index)
    try:
        yield
    finally:
        library().vgpu_pop_placement()
