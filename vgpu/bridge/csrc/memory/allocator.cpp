#include "memory/allocator.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <torch/headeronly/version.h>

#include <cstring>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "core/install.h"
#include "memory/ledger.h"

namespace vgpu {
namespace {

vram_stats stats_of(c10::DeviceIndex index) {
  vram_stats stats;
  vram.stats(newest_pool(index).get(), &stats);
  return stats;
}

void report(c10::CachingAllocator::StatArray& stats, uint64_t current, uint64_t peak, uint64_t total) {
  auto& all = stats[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)];
  all.current = current;
  all.peak = peak;
  all.allocated = total;
  all.freed = total - current;
}

void* ledger_of(c10::DeviceIndex index) { return ledgers[resolve(index)]; }

vram_ledger_stats books_of(c10::DeviceIndex index) {
  vram_ledger_stats books;
  vram.ledger_stats(ledger_of(index), &books);
  return books;
}

c10::CachingDeviceAllocator::DeviceStats as_device_stats(const vram_ledger_stats& books) {
  c10::CachingDeviceAllocator::DeviceStats stats;
  const auto copy = [](c10::CachingAllocator::Stat& to, const vram_stat& from) {
    to.current = from.current, to.peak = from.peak, to.allocated = from.allocated, to.freed = from.freed;
  };
#define BY_POOL(name) \
  for (int pool = 0; pool < 3; ++pool) copy(stats.name[pool], books.name[pool])
  BY_POOL(allocation);
  BY_POOL(segment);
  BY_POOL(active);
  BY_POOL(inactive_split);
  BY_POOL(allocated_bytes);
  BY_POOL(reserved_bytes);
  BY_POOL(active_bytes);
  BY_POOL(inactive_split_bytes);
  BY_POOL(requested_bytes);
#undef BY_POOL
  copy(stats.oversize_allocations, books.oversize_allocations);
  copy(stats.oversize_segments, books.oversize_segments);
  stats.num_alloc_retries = books.num_alloc_retries;
  stats.num_ooms = books.num_ooms;
#if TORCH_VERSION_MINOR >= 12
  stats.num_oom_rejections = books.num_oom_rejections;
#endif
  stats.num_sync_all_streams = books.num_sync_all_streams;
  stats.num_device_alloc = books.num_device_alloc;
  stats.num_device_free = books.num_device_free;
  stats.max_split_size = books.max_split_size;
  return stats;
}

// Its figures are the newest pool's.
struct DeviceAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    const c10::DeviceIndex index = this_thread.device;
    return allocate_in(pool_for(index).get(), index, nbytes);
  }
  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "vgpu memory cannot be copied through raw pointers: use clone()");
  }

  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override { record_stream(data, stream); }
  void emptyCache(c10::MempoolId_t) override {
    for (c10::DeviceIndex index = 0; index < device_count(); ++index) vram.empty_cache(newest_pool(index).get());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const vram_stats pool = stats_of(index);
    c10::CachingDeviceAllocator::DeviceStats stats;
    report(stats.allocation, pool.blocks, pool.peak_blocks, pool.total_blocks);
    report(stats.allocated_bytes, pool.allocated, pool.peak_allocated, pool.total_allocated);
    report(stats.reserved_bytes, pool.reserved, pool.peak_reserved, pool.total_reserved);
    stats.active = stats.allocation;
    stats.active_bytes = stats.allocated_bytes;
    stats.num_ooms = pool.out_of_memory_errors;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override { vram.reset_totals(newest_pool(index).get()); }
  void resetPeakStats(c10::DeviceIndex index) override { vram.reset_peaks(newest_pool(index).get()); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const vram_stats pool = stats_of(index);
    return {pool.size - pool.allocated, pool.size};
  }
};

// Its figures are the ledger's.
struct CardAllocator final : DeviceAllocator {
  void emptyCache(c10::MempoolId_t pool) override {
    for (c10::DeviceIndex index = 0; index < device_count(); ++index) {
      const int64_t frees = books_of(index).num_device_free;
      vram.ledger_empty_cache(ledgers[index]);
      if (books_of(index).num_device_free != frees)  // cudaFree waits for the card
        report_sync({.kind = Sync::host_waits_for_device, .device = index, .is_implied = true});
    }
    DeviceAllocator::emptyCache(pool);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    return as_device_stats(books_of(index));
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override { vram.ledger_reset_totals(ledger_of(index)); }
  void resetPeakStats(c10::DeviceIndex index) override { vram.ledger_reset_peaks(ledger_of(index)); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const vram_ledger_stats books = books_of(index);
    return {books.driver_free, books.total};
  }
};

}  // namespace

c10::Allocator* device_allocator() {
  static DeviceAllocator* allocator = is_cuda() ? new CardAllocator : new DeviceAllocator;
  return allocator;
}

void install_allocator() { c10::SetAllocator(device_type, device_allocator(), /*priority=*/UINT8_MAX); }

void free_block(void* block) {
  if (C10_UNLIKELY(is_observed()) && vram.address(block)) {
    for (Observer* observer : observers()) observer->on_free(vram.address(block));
  }
  vram.free(block);
}

c10::DataPtr allocate_in(void* pool, c10::DeviceIndex index, size_t nbytes) {
  note_use();
  vram_error error;
  // Ask the ledger before the pool, so that running out of memory raises CUDA's error and not the pool's.
  void* entry = ledgers[index] ? vram.book(ledgers[index], nbytes, current_stream(index), &error) : nullptr;
  if (ledgers[index] && !entry) raise(error);
  if (C10_UNLIKELY(has_private_pools.load(std::memory_order_relaxed)) && entry) {
    if (c10::DataPtr part = place_entry(entry, pool, index, nbytes)) return part;
  }
  void* block = vram.allocate(pool, nbytes, &error);
  if (entry) block ? vram.attach(block, entry) : vram.refund(entry);
  if (!block) raise(error);
  c10::DataPtr data = own_block(block, index);
  if (C10_UNLIKELY(largest_computed != SIZE_MAX) && nbytes && nbytes <= largest_computed) {
    // A skipped kernel of the program's own may leave this unwritten. Zeros are finite, and valid indices.
    const Pin pin(block, 0, nbytes, VRAM_WRITE);
    std::memset(data.get(), 0, nbytes);
  }
  return data;
}

void record_stream(const c10::DataPtr& data, c10::Stream stream) {
  if (const Part* part = part_of(data); part && part->entry) vram.record_entry_stream(part->entry, stream.id());
  if (!is_cuda() || data.get_deleter() != &free_block || !data.get()) return;
  vram.record_stream(data.get_context(), stream.id());
  for (Observer* observer : observers()) observer->on_record_stream(data.get(), stream.device_index(), stream.id());
}

void copy_bytes(const c10::DataPtr& target, const char* source, void* source_block, size_t nbytes) {
  void* target_block = holder_of(target);
  char* start = static_cast<char*>(target.get());
  constexpr size_t kPiece = 2 << 20;
  for (size_t done = 0; done < nbytes; done += kPiece) {
    const size_t piece = std::min(kPiece, nbytes - done);
    std::optional<Pin> from;
    if (source_block)
      from.emplace(source_block, source - vram.address(source_block) + done, piece, VRAM_READ | VRAM_VERIFY_LATER);
    Pin to(target_block, start - vram.address(target_block) + done, piece, VRAM_WRITE);
    std::memcpy(start + done, source + done, piece);
    if (from) from->verify();
  }
}

c10::DataPtr copy_into(void* pool, c10::DeviceIndex index, const void* source, size_t nbytes) {
  c10::DataPtr data = allocate_in(pool, index, nbytes);
  copy_bytes(data, static_cast<const char*>(source), nullptr, nbytes);
  return data;
}

void note_transfer(void* pool, size_t nbytes) {
#ifdef __GLIBC__
  static thread_local size_t since_trim = 0;
  if ((since_trim += nbytes) < (16 << 20)) return;
  since_trim = 0;
  vram_stats stats;
  vram.stats(pool, &stats);
  if (stats.spilled) malloc_trim(0);
#endif
}

int Pin::pin_over_budget(int mode, vram_error& error) {
  overdraw_or_raise(error);
  const int outcome = vram.pin(block_, offset_, nbytes_, mode | VRAM_OVERDRAW, &error);
  if (outcome < 0) raise(error);
  return outcome;
}

void Pin::verify() const {
  vram_error error;
  if (is_mapped_ && vram.verify(block_, offset_, nbytes_, &error)) raise(error);
}

Pin pin_storage(const c10::StorageImpl& storage, size_t begin, size_t end, int mode) {
  if (void* block = block_of(storage)) return Pin(block, begin, end - begin, mode);
  // A part of a block, or else a storage around a raw device pointer. Pickling and slicing a storage make those.
  const char* start = static_cast<const char*>(storage.data()) + begin;
  void* block = holder_of(storage.data_ptr());
  if (!block) block = vram.find_block(start, end - begin);
  TORCH_CHECK(block, "this tensor was made from a pointer that is not live vgpu memory");
  return Pin(block, start - vram.address(block), end - begin, mode);
}

void resize_storage(c10::StorageImpl& storage, size_t nbytes) {
  void* old_block = holder_of(storage.data_ptr());
  TORCH_CHECK(storage.resizable() && old_block, "Trying to resize storage that is not resizable");
  c10::DataPtr data = allocate_in(vram.pool_of(old_block), storage.device().index(), nbytes);
  Range kept{static_cast<const char*>(storage.data()), std::min(nbytes, storage.nbytes())};
  if (kept.nbytes && is_capturing(storage.device().index()))
    capture_resize(storage, data, std::exchange(kept.nbytes, 0));
  if (is_observed() && kept.nbytes)
    report_access("resize_storage", storage.device().index(), kept, Range{static_cast<char*>(data.get()), kept.nbytes});
  if (nbytes <= largest_computed) copy_bytes(data, kept.address, old_block, kept.nbytes);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(nbytes);
}

}  // namespace vgpu
