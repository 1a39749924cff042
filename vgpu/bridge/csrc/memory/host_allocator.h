// Page-locked host memory, as torch's `pin_memory` asks for. Here it is ordinary memory that is counted.
#pragma once

#include <cstddef>

namespace at {
struct HostAllocator;
}

namespace vgpu {

at::HostAllocator* host_allocator();
void limit_pinned_cache(size_t largest_rounded, size_t largest_cached);
// No bytes means that the memory is pinned no longer.
void set_pinned(const void* address, size_t nbytes);
bool is_pinned(const void* address);

}  // namespace vgpu
