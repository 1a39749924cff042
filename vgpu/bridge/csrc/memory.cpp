#include "memory.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "runtime.h"

namespace vgpu {
namespace {

// Copies a piece at a time, to stay within the RAM budget. `source_block` is null for host memory.
void copy_bytes(void* target_block, const char* source, void* source_block, size_t nbytes) {
  constexpr size_t kPiece = 2 << 20;
  for (size_t done = 0; done < nbytes; done += kPiece) {
    const size_t piece = std::min(kPiece, nbytes - done);
    std::optional<Pin> from;
    if (source_block) from.emplace(source_block, done, piece, VRAM_READ);
    Pin to(target_block, done, piece, VRAM_WRITE);
    std::memcpy(vram.address(target_block) + done, source + done, piece);
  }
}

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

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    const c10::DeviceIndex index = this_thread.device;
    return allocate_in(pool_for(index).get(), index, nbytes);
  }
  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "vgpu memory cannot be copied through raw pointers: use clone()");
  }

  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}  // no work is ever pending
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

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

void install_allocator() { c10::SetAllocator(kDevice, device_allocator()); }

c10::DataPtr allocate_in(void* pool, c10::DeviceIndex index, size_t nbytes) {
  vram_error error;
  void* block = vram.allocate(pool, nbytes, &error);
  if (!block) raise(error);
  return own_block(block, index);
}

c10::DataPtr copy_into(void* pool, c10::DeviceIndex index, const void* source, size_t nbytes) {
  c10::DataPtr data = allocate_in(pool, index, nbytes);
  copy_bytes(data.get_context(), static_cast<const char*>(source), nullptr, nbytes);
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

Pin pin_storage(const c10::StorageImpl& storage, size_t begin, size_t end, int mode) {
  if (void* block = block_of(storage)) return Pin(block, begin, end - begin, mode);
  // A storage around a raw device pointer. Pickling and slicing a storage make these.
  const char* start = static_cast<const char*>(storage.data()) + begin;
  void* block = vram.find_block(start, end - begin);
  TORCH_CHECK(block, "this tensor was made from a pointer that is not live vgpu memory");
  return Pin(block, start - vram.address(block), end - begin, mode);
}

void resize_storage(c10::StorageImpl& storage, size_t nbytes) {
  void* old_block = block_of(storage);
  TORCH_CHECK(storage.resizable() && old_block, "Trying to resize storage that is not resizable");
  c10::DataPtr data = allocate_in(vram.pool_of(old_block), storage.device().index(), nbytes);
  copy_bytes(data.get_context(), vram.address(old_block), old_block, std::min(nbytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(nbytes);
}

}  // namespace vgpu
