// Pinned host memory: ordinary memory that answers yes to is_pinned().
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "devices.h"
#include "runtime.h"

namespace vgpu {
namespace {

auto& pinned_ranges = *new std::map<const char*, size_t>;

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    void* data = c10::alloc_cpu(nbytes);
    c10::DataPtr owner(data, data, &release, c10::kCPU);
    std::lock_guard lock(tables_mutex);
    if (data) pinned_ranges[static_cast<char*>(data)] = nbytes;
    return owner;
  }
  static void release(void* data) {
    {
      std::lock_guard lock(tables_mutex);
      pinned_ranges.erase(static_cast<char*>(data));
    }
    c10::free_cpu(data);
  }
  void copy_data(void* target, const void* source, size_t nbytes) const override {
    default_copy_data(target, source, nbytes);
  }

  // Copies are done when they return and nothing is cached, so there is nothing to wait for or count.
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { TORCH_CHECK_NOT_IMPLEMENTED(false, "vgpu keeps no pinned-memory statistics"); }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

}  // namespace

c10::Allocator* install_pinned_allocator() {
  auto* allocator = new PinnedAllocator;
  at::setHostAllocator(kDevice, allocator);
  return allocator;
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
