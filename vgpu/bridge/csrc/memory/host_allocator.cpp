// Pinned host memory: ordinary memory that answers yes to is_pinned().
#include "memory/host_allocator.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>
#include <chrono>
#include <map>

#include "core/install.h"
#include "core/observer.h"
#include "memory/host_pages.h"

namespace vgpu {
namespace {

// What torch's cache of pinned blocks would hold. Only sizes are kept: the memory itself is freed at once.
class HostCache {
 public:
  // Returns the size of the block that the request gets.
  size_t take(size_t nbytes, int64_t microseconds) {
    size_t size = nbytes <= std::min(largest_rounded, largest_cached) ? std::bit_ceil(nbytes) : nbytes;
    Bucket& bucket = bucket_of(size);
    const auto fit = std::find_if(bucket.cached.rbegin(), bucket.cached.rend(), [&](size_t s) { return s >= size; });
    if (fit != bucket.cached.rend()) {
      size = *fit;
      bucket.cached.erase(std::next(fit).base());
    } else {
      stats_.allocations.increase(1), stats_.allocated_bytes.increase(size);
      stats_.host_alloc_time.increase(microseconds);
    }
    bucket.blocks.increase(1), bucket.bytes.increase(size);
    return size;
  }

  void give_back(size_t size) {
    Bucket& bucket = bucket_of(size);
    bucket.blocks.decrease(1), bucket.bytes.decrease(size);
    size > largest_cached ? release(size) : bucket.cached.push_back(size);
  }

  void empty() {
    for (Bucket& bucket : buckets_) {
      for (size_t size : std::exchange(bucket.cached, {})) release(size);
    }
  }

  // As in torch, the active peaks are the sums of the buckets' peaks.
  at::HostStats stats() const {
    const auto add = [](at::Stat& sum, const at::Stat& part) {
      sum.current += part.current, sum.peak += part.peak, sum.allocated += part.allocated, sum.freed += part.freed;
    };
    at::HostStats stats = stats_;
    for (const Bucket& bucket : buckets_)
      add(stats.active_requests, bucket.blocks), add(stats.active_bytes, bucket.bytes);
    stats.num_host_alloc = stats.allocations.allocated, stats.num_host_free = stats.allocations.freed;
    return stats;
  }

  template <typename Visit>
  void for_stats(Visit visit) {
    visit(stats_.allocations), visit(stats_.allocated_bytes), visit(stats_.host_alloc_time),
        visit(stats_.host_free_time);
    for (Bucket& bucket : buckets_) visit(bucket.blocks), visit(bucket.bytes);
  }

  size_t largest_rounded = SIZE_MAX, largest_cached = SIZE_MAX;

 private:
  struct Bucket {
    std::vector<size_t> cached;
    at::Stat blocks, bytes;  // in use
  };

  Bucket& bucket_of(size_t size) { return buckets_[std::bit_width(size - 1)]; }
  void release(size_t size) {
    stats_.allocations.decrease(1), stats_.allocated_bytes.decrease(size);
    stats_.host_free_time.increase(0);  // the memory is gone already
  }

  std::array<Bucket, 64> buckets_;
  at::HostStats stats_;
};

// The tables' mutex guards these.
auto& pinned_ranges = *new std::map<const char*, size_t>;
auto& block_sizes = *new std::map<const void*, size_t>;
auto& cache = *new HostCache;

struct HostAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    if (!nbytes) return {nullptr, nullptr, &release, c10::kCPU};
    const auto start = std::chrono::steady_clock::now();
    void* data = try_map_pages(nbytes);
    if (!data) data = c10::alloc_cpu(nbytes);
    const int64_t microseconds = (std::chrono::steady_clock::now() - start) / std::chrono::microseconds(1);
    set_pinned(data, nbytes);
    std::lock_guard lock(tables_mutex);
    block_sizes[data] = cache.take(nbytes, microseconds);
    return {data, data, &release, c10::kCPU};
  }
  static void release(void* data) {
    set_pinned(data, 0);
    {
      std::lock_guard lock(tables_mutex);
      if (const auto block = block_sizes.extract(data)) cache.give_back(block.mapped());
    }
    if (!try_unmap_pages(data)) c10::free_cpu(data);
  }
  void copy_data(void* target, const void* source, size_t nbytes) const override {
    default_copy_data(target, source, nbytes);
  }

  // Copies are done when they return, so there is nothing to wait for.
  bool record_event(void*, void*, c10::Stream) override { return true; }

  void empty_cache() override {
    std::lock_guard lock(tables_mutex);
    cache.empty();
  }
  at::HostStats get_stats() override {
    std::lock_guard lock(tables_mutex);
    return cache.stats();
  }
  void reset_accumulated_stats() override {
    std::lock_guard lock(tables_mutex);
    cache.for_stats([](auto& stat) { stat.reset_accumulated(); });
  }
  void reset_peak_stats() override {
    std::lock_guard lock(tables_mutex);
    cache.for_stats([](auto& stat) { stat.reset_peak(); });
  }
};

}  // namespace

at::HostAllocator* host_allocator() {
  static auto* allocator = new HostAllocator;
  return allocator;
}

void install_host_allocator() { at::setHostAllocator(device_type, host_allocator(), /*priority=*/UINT8_MAX); }

void limit_pinned_cache(size_t largest_rounded, size_t largest_cached) {
  std::lock_guard lock(tables_mutex);
  cache.largest_rounded = largest_rounded, cache.largest_cached = largest_cached;
}

void set_pinned(const void* address, size_t nbytes) {
  std::unique_lock lock(tables_mutex);
  const auto earlier = pinned_ranges.extract(static_cast<const char*>(address));
  if (nbytes) pinned_ranges[static_cast<const char*>(address)] = nbytes;
  lock.unlock();
  if (!earlier) return;
  for (Observer* observer : observers()) observer->on_free_pinned({earlier.key(), earlier.mapped()});
}

Range find_pinned(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  std::lock_guard lock(tables_mutex);
  auto range = pinned_ranges.upper_bound(byte);
  if (range == pinned_ranges.begin()) return {};
  --range;
  return byte < range->first + range->second ? Range{range->first, range->second} : Range{};
}

}  // namespace vgpu
