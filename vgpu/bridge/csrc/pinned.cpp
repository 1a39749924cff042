// Pinned host memory: ordinary memory that answers yes to is_pinned().
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "devices.h"
#include "runtime.h"

namespace vgpu {
namespace {

auto& pinned_ranges = *new std::map<const char*, size_t>;
auto& pinned_stats = *new at::HostStats;

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    void* data = c10::alloc_cpu(nbytes);
    c10::DataPtr owner(data, data, &release, c10::kCPU);
    if (data) set_pinned(data, nbytes);
    return owner;
  }
  static void release(void* data) {
    set_pinned(data, 0);
    c10::free_cpu(data);
  }
  void copy_data(void* target, const void* source, size_t nbytes) const override {
    default_copy_data(target, source, nbytes);
  }

  // Copies are done when they return and nothing is cached, so there is nothing to wait for or release.
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}

  at::HostStats get_stats() override {
    std::lock_guard lock(tables_mutex);
    at::HostStats stats = pinned_stats;
    stats.active_requests = stats.allocations, stats.active_bytes = stats.allocated_bytes;
    return stats;
  }
  void reset_accumulated_stats() override {
    std::lock_guard lock(tables_mutex);
    pinned_stats.allocations.reset_accumulated(), pinned_stats.allocated_bytes.reset_accumulated();
  }
  void reset_peak_stats() override {
    std::lock_guard lock(tables_mutex);
    pinned_stats.allocations.reset_peak(), pinned_stats.allocated_bytes.reset_peak();
  }
};

}  // namespace

at::HostAllocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

void install_pinned_allocator() { at::setHostAllocator(device_type, pinned_allocator(), /*priority=*/UINT8_MAX); }

void set_pinned(const void* address, size_t nbytes) {
  std::lock_guard lock(tables_mutex);
  if (const auto old = pinned_ranges.extract(static_cast<const char*>(address))) {
    pinned_stats.allocations.decrease(1), pinned_stats.allocated_bytes.decrease(old.mapped());
  }
  if (!nbytes) return;
  pinned_ranges[static_cast<const char*>(address)] = nbytes;
  pinned_stats.allocations.increase(1), pinned_stats.allocated_bytes.increase(nbytes);
}

bool is_pinned(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  std::lock_guard lock(tables_mutex);
  auto range = pinned_ranges.upper_bound(byte);
  if (range == pinned_ranges.begin()) return false;
  --range;
  return byte < range->first + range->second;
}

}  // namespace vgpu
