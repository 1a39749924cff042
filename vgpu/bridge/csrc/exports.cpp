// What Python calls, through ctypes, so that one build serves every Python version.
// A function that can fail returns null, or the text of its error.
#include <ATen/core/CachingHostAllocator.h>
#include <pthread.h>

#include "card/device_code.h"
#include "card/dry_run.h"
#include "card/rules.h"
#include "card/temporaries.h"
#include "compute/tf32.h"
#include "core/install.h"
#include "dispatch/deferral.h"
#include "dispatch/kernel.h"
#include "dispatch/launch.h"
#include "memory/allocator.h"
#include "memory/host_allocator.h"
#include "memory/host_pages.h"
#include "memory/host_view.h"
#include "memory/ledger.h"
#include "races/checker.h"
#include "random/philox.h"
#include "runtime/collectives.h"
#include "runtime/generator.h"
#include "runtime/gpu_trace.h"
#include "runtime/profiler.h"
#include "runtime/streams.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace vgpu {
namespace {

template <typename Body>
const char* caught(Body&& body) noexcept {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

// Torch's CUDA build warns when its kernels are replaced.
struct Quiet final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  const c10::WarningUtils::WarningHandlerGuard guard{this};
};

thread_local std::vector<std::pair<Placement, PoolRef>> outer_placements;

void push_placement(const Placement& placement) {
  outer_placements.emplace_back(this_thread.placement, PoolRef(placement.pool));
  this_thread.placement = placement;
}

at::Tensor tensor_of(c10::TensorImpl* tensor) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor));
}

}  // namespace

// With `count_cards`, the device is torch's CUDA, and this must come before torch._C is imported.
EXPORT const char* vgpu_install(const vram_api* api, int (*count_cards)()) {
  return caught([&] {
    vram = *api;
    device_type = count_cards ? c10::kCUDA : c10::kPrivateUse1;
    count_visible_cards = count_cards;
    constexpr auto lock = [] { tables_mutex.lock(), scratch_lock.lock(); };
    constexpr auto unlock = [] { scratch_lock.unlock(), tables_mutex.unlock(); };
    pthread_atfork(lock, unlock, [] { decltype(unlock)()(), note_fork(); });
    install_guard();
    install_hooks();
    install_allocator();
    install_host_allocator();
    install_scratch_allocator();
    if (is_cuda()) install_memory_profiling();
    Quiet quiet;
    register_storage_ops();
    register_fallback();
    register_host_views();
    if (!is_cuda()) register_autocast();  // CUDA's is in every build of torch
  });
}

EXPORT const char* vgpu_route(const char* name, const char* overload, const char* key, const Recipe* recipe) {
  Quiet quiet;
  return caught([&] { register_route(name, overload, c10::parseDispatchKey(key), *recipe); });
}

EXPORT const char* vgpu_bind(int index, void* pool) {
  return caught([&] { bind(index, pool); });
}

EXPORT void vgpu_set_default_generator(c10::GeneratorImpl* generator) { set_default_generator(generator); }

EXPORT void vgpu_describe_card(int64_t threads, bool tf32) { resident_threads = threads, has_tf32 = tf32; }

EXPORT void vgpu_set_in_cudnn_rnn(bool is_in) { is_in_cudnn_rnn = is_in; }

// Fills each row with consecutive uniforms of one thread, from that row's position in its stream.
EXPORT void vgpu_draw_uniform_rows(uint64_t seed, uint64_t thread, const uint64_t* positions, float* rows,
                                   int64_t count, int64_t length) {
  draw_uniform_rows(seed, thread, {positions, size_t(count)}, rows, length);
}

EXPORT void* vgpu_pool_of(const c10::TensorImpl* tensor) { return pool_of(*tensor); }

EXPORT void vgpu_push_placement(void* pool, int index) {
  push_placement({pool, static_cast<c10::DeviceIndex>(index), /*forced=*/true});
}

// Does nothing, and returns false, for a tensor that is in no pool.
EXPORT bool vgpu_push_placement_of(const c10::TensorImpl* tensor) {
  void* pool = pool_of(*tensor);
  if (pool) push_placement({pool, tensor->device().index(), /*forced=*/false});
  return pool;
}

EXPORT void vgpu_pop_placement() {
  this_thread.placement = outer_placements.back().first;
  outer_placements.pop_back();
}

EXPORT void vgpu_wrap_number(c10::TensorImpl* tensor) { tensor->set_wrapped_number(true); }

EXPORT const char* vgpu_adapt_exchange_table(void* table) {
  return caught([&] { adapt_exchange_table(table); });
}

// The rest is for cards only.

EXPORT const char* vgpu_register_collectives() { return caught(register_collectives); }

EXPORT const char* vgpu_release_gil_in(const char* name, const char* key) {
  Quiet quiet;
  return caught([&] { release_gil_in(name, c10::parseDispatchKey(key)); });
}

EXPORT void vgpu_set_ledger(int index, void* ledger) { ledgers[index] = ledger; }

EXPORT int vgpu_device_count() { return device_count(); }

EXPORT bool vgpu_in_bad_fork() { return in_bad_fork; }

EXPORT void* vgpu_allocator(bool pinned) { return pinned ? host_allocator() : device_allocator(); }

// Whether any op has used a card since the last call.
EXPORT bool vgpu_take_usage() { return was_used.exchange(false); }

EXPORT void vgpu_set_pinned(const void* address, size_t nbytes) { set_pinned(address, nbytes); }

EXPORT bool vgpu_is_pinned(const void* address) { return is_pinned(address); }

EXPORT void vgpu_limit_pinned_cache(size_t largest_rounded, size_t largest_cached) {
  limit_pinned_cache(largest_rounded, largest_cached);
}

EXPORT void vgpu_empty_pinned_cache() { host_allocator()->empty_cache(); }

EXPORT void vgpu_reset_pinned_stats(bool peaks) {
  peaks ? host_allocator()->reset_peak_stats() : host_allocator()->reset_accumulated_stats();
}

// Writes six rows of four figures, which _cuda/runtime/host_allocator.py names.
EXPORT void vgpu_pinned_stats(int64_t* figures) {
  const at::HostStats stats = host_allocator()->get_stats();
  for (const auto& stat : {stats.allocations, stats.allocated_bytes, stats.active_requests, stats.active_bytes}) {
    figures = std::ranges::copy(std::array{stat.current, stat.peak, stat.allocated, stat.freed}, figures).out;
  }
  for (const auto& time : {stats.host_alloc_time, stats.host_free_time}) {
    figures = std::ranges::copy(std::array{time.total, time.max, time.min, time.count}, figures).out;
  }
}

EXPORT void vgpu_synchronize_device(int index) { synchronize_device(index); }

EXPORT void vgpu_synchronize_stream(int index, int64_t stream) {
  synchronize_stream(stream_on({device_type, static_cast<c10::DeviceIndex>(index)}, stream));
}

// Of two recorded events of one card.
EXPORT double vgpu_milliseconds_between(void* start, void* end) { return milliseconds_between(start, end); }

EXPORT void vgpu_arm_race_checker(const races::Callbacks* callbacks) { races::arm(callbacks); }

EXPORT void vgpu_check_host_read(const char* name, const c10::TensorImpl* tensor) {
  races::check_host_read(name, *tensor);
}

EXPORT void vgpu_check_event_is_done(const void* event) { races::check_event_is_done(event); }

EXPORT void vgpu_forget_reported_races() { races::forget_reported(); }

EXPORT int64_t vgpu_count_race_records() { return races::count_records(); }

EXPORT void vgpu_stop_reporting_on_this_thread() { stop_reporting_on_this_thread(); }

EXPORT void vgpu_start_gpu_trace() { start_gpu_trace(); }

EXPORT void vgpu_install_profiler(const char* device_properties) { install_profiler(device_properties); }

EXPORT void vgpu_pause_profiler(bool is_paused) { pause_profiler(is_paused); }

EXPORT void vgpu_report_out_of_memory(int index, int64_t nbytes, size_t allocated, size_t reserved) {
  c10::reportOutOfMemoryToProfiler(nbytes, allocated, reserved, {device_type, static_cast<c10::DeviceIndex>(index)});
}

// The storage is empty, and comes to own the block.
EXPORT void vgpu_give_block(c10::StorageImpl* storage, void* block) {
  storage->set_data_ptr_noswap(own_block(block, storage->device().index()));
  storage->set_nbytes(vram.nbytes(block));
  storage->set_resizable(false);
}

EXPORT void vgpu_set_launch_callback(LaunchCallback callback) { set_launch_callback(callback); }

EXPORT void vgpu_bypass_cache() { bypasses_cache = true; }

EXPORT void vgpu_report_implicit_syncs(bool on) { reports_implicit_syncs = on; }

EXPORT void vgpu_size_blas_workspaces(size_t (*choose)()) { size_blas_workspaces(choose); }

EXPORT const char* vgpu_book_blas_lt_workspace(int index, size_t nbytes) {
  return caught([&] { book_blas_lt_workspace(index, nbytes); });
}

EXPORT void vgpu_watch_blas_workspaces(void (*listener)(int)) { on_blas_workspace = listener; }

EXPORT void vgpu_watch_cudnn_workspaces(void (*listener)(int, size_t, bool)) { on_cudnn_workspace = listener; }

EXPORT void vgpu_set_largest_computed(size_t nbytes) { set_dry_run_limit(nbytes); }

EXPORT size_t vgpu_largest_computed() { return largest_computed; }

EXPORT bool vgpu_has_placeholders(c10::TensorImpl* tensor) { return has_placeholders(tensor_of(tensor)); }

EXPORT const char* vgpu_mark_skipped(c10::TensorImpl* tensor, bool fill) {
  return caught([&] { mark_skipped(tensor_of(tensor), fill); });
}

EXPORT const char* vgpu_allow_deferral(size_t largest_computed_bytes) {
  Quiet quiet;
  return caught([&] { allow_deferral(largest_computed_bytes); });
}

EXPORT const char* vgpu_set_deferred(c10::StorageImpl* storage, bool is_deferred) {
  return caught([&] { set_deferred(storage, is_deferred); });
}

// Returns whether it was paused.
EXPORT bool vgpu_pause_deferral(bool is_paused) { return std::exchange(deferral_is_paused, is_paused); }

EXPORT bool vgpu_try_clear_pages(const c10::StorageImpl* storage) { return try_clear_pages(*storage); }

EXPORT bool vgpu_is_untouched(const c10::StorageImpl* storage) { return is_untouched(*storage); }

EXPORT bool vgpu_is_private(const c10::StorageImpl* storage) { return is_private(*storage); }

EXPORT void vgpu_find_allocation(const char* address, Range* found) { *found = find_allocation(address); }

EXPORT void vgpu_find_pinned(const char* address, Range* found) { *found = find_pinned(address); }

EXPORT int vgpu_card_holding(const char* address) { return card_holding(address); }

EXPORT const ExtensionServices* vgpu_extension_services() { return &extension_services(); }

EXPORT const char* vgpu_pin(const c10::StorageImpl* storage, const Range* range, bool is_writable, Pin** pin) {
  return caught([&] { *pin = pin_range(storage, *range, is_writable); });
}

EXPORT const char* vgpu_unpin(Pin* const* pins, size_t count) {
  return caught([&] { verify_and_unpin({pins, count}); });
}

EXPORT const char* vgpu_report_launch(const char* name, int index, int64_t stream, const Touched* reads,
                                      size_t read_count, const Touched* writes, size_t write_count, int64_t began) {
  return caught([&] { report_finished(name, index, stream, {reads, read_count}, {writes, write_count}, began); });
}

// 0 if the storage is not in a ledger.
EXPORT uint64_t vgpu_ledger_address(const c10::StorageImpl* storage) {
  if (const Part* part = part_of(storage->data_ptr()); part && part->entry) {
    vram_location where;
    vram.locate(part->entry, &where);
    return where.address;
  }
  void* block = block_of(*storage);
  return block ? vram.ledger_address(block) : 0;
}

EXPORT void vgpu_count_memory_use() { count_memory_use(); }

EXPORT void vgpu_read_memory_use(MemoryUse* use, bool restart) { *use = read_memory_use(restart); }

EXPORT void vgpu_clear_blas_workspaces() { clear_blas_workspaces(); }

}  // namespace vgpu
