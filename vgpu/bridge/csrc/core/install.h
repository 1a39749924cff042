// The parts that torch asks of any accelerator. Each is registered once, when the bridge is installed.
#pragma once

#include <cstddef>

namespace at {
struct HostAllocator;
}

namespace vgpu {

void install_guard();
void install_hooks();
void install_allocator();
void install_scratch_allocator();
void install_host_allocator();

at::HostAllocator* host_allocator();
void limit_pinned_cache(size_t largest_rounded, size_t largest_cached);
// No bytes means that the memory is pinned no longer.
void set_pinned(const void* address, size_t nbytes);
bool is_pinned(const void* address);

}  // namespace vgpu
